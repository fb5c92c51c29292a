"""Running code in a process of its own: for settings that JAX fixes at its start, and crashes."""

import os
import subprocess
import sys


def run_python(*arguments, timeout=280, **settings):
    """What the process prints. It must succeed."""
    environment = os.environ | settings | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout
