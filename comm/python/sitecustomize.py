"""Python runs this as it starts, because rsrun has put this directory first on PYTHONPATH."""

import _rsrun.hook.startup

_rsrun.hook.startup.run()
