"""The part of rsrun that runs inside the ranks. It is not for programs to import."""

import os

# The directory that rsrun has put on PYTHONPATH.
BUNDLE = os.path.dirname(os.path.dirname(__file__))
