"""Running a few lines of Python as two ranks on the loopback interface."""

import os
import socket
import subprocess
import sys
from pathlib import Path


def run_ranks(code, *arguments):
    """Each rank's last line of output."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    group |= {"PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[:2]))}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", code, *map(str, arguments)],
            env=os.environ | group | {"RANK": rank},
            cwd=Path(arguments[0]).parent,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        outputs = [rank.communicate(timeout=300)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    return [output.splitlines()[-1] for output in outputs]
