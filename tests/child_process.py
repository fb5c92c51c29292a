"""Running code in a process of its own: for settings that JAX fixes at its start, and crashes."""

import os
import subprocess
import sys


def child_environment(**settings):
    """With these variables set, and with the modules that this process can import."""
    return os.environ | settings | {"PYTHONPATH": os.pathsep.join(sys.path)}


def run_python(*arguments, timeout=280, **settings):
    """What the process prints. It must succeed."""
    environment = child_environment(**settings)
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout
