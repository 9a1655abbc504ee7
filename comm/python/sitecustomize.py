"""Python runs this as it starts, because rsrun has put this directory first on PYTHONPATH.

A rank may run tools on any Python, so even Python 2 must be able to read this file.
"""

import os
import sys

if sys.version_info >= (3, 8):  # noqa: UP036
    import _rsrun.hook.startup

    _rsrun.hook.startup.run()
else:
    # The hook cannot run here, so the tool gets its own start-up file, if it has one.
    bundle = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != bundle]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError:
        sys.modules["sitecustomize"] = ours
