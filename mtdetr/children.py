"""Starts a module of this package as a process.

They are plain subprocesses: `multiprocessing` would run the user's script again in each, unless it guards its main.
"""

import os
import subprocess
import sys


def start_module(module: str, *arguments: object) -> subprocess.Popen[bytes]:
    """With pipes to its input and output. It imports what this process would."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # Ctrl-C is for the parent, which ends its children.
    )
