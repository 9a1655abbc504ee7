#!/usr/bin/python3.11
"""Runs on the emulated Arm machine. Each line on the console is a command, and gets a line with its result."""

import json
import os
import subprocess
import sys

print("ready", flush=True)
for line in sys.stdin:
    command, variables = json.loads(line)
    result = subprocess.run(
        command, env=os.environ | variables, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    print(json.dumps([result.returncode, result.stdout, result.stderr]), flush=True)
