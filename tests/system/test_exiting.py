"""The exit of a successful command."""

import subprocess
import sys

SCRIPT = """
import atexit, sys, torchvision
from imtrain.system.errors import run_command

atexit.register(lambda: print("an exit handler", file=sys.stderr))
left_open = open(sys.argv[1], "w")
run_command(lambda argv: left_open.write("a user's log"))
"""


def test_the_exit_is_quiet_and_loses_nothing(tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path / "log"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "an exit handler\n")
    assert (tmp_path / "log").read_text() == "a user's log"
