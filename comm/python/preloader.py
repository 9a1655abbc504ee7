"""The script that --preload runs. It is apart from the package, so that no module of that hides one of Python's."""

from _rsrun.preload.server import main

main()
