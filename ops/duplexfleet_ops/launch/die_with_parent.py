"""A script that has Linux kill it when its parent dies, and then becomes the given command.

    python die_with_parent.py PARENT_PID COMMAND...

`preexec_fn` could ask for the same, but it runs Python between fork and exec. Python then finalizes
what the parent's other threads held, and a finalizer may wait for ever for a thread that the child
does not have. That of PyAV's scaler does.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    parent_pid, *command = sys.argv[1:]
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() == int(parent_pid):  # Otherwise it has died already, and no signal will come.
        try:
            os.execvp(command[0], command)
        except OSError as error:
            sys.exit(f"cannot run {command[0]}: {error.strerror}")
