"""Under `pytest --fast`, every Python process loads this, and then cannot start Ray's servers."""

import os
import sys
from pathlib import Path

SERVERS = ("gcs_server", "raylet")


def refuse_ray(event, arguments):
    if event == "subprocess.Popen" and Path(os.fsdecode(arguments[0])).name in SERVERS:
        # The file fails the test, even if the command reports the error as the test expects.
        Path(os.environ["TEST_OUTPUT"], "started-ray").touch()
        raise RuntimeError("A test that starts Ray must have the marker `ray`.")


sys.addaudithook(refuse_ray)
