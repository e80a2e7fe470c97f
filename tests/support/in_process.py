"""A fleet, and the operator's commands, inside the test's own process. See services.py."""

import contextlib
import io
import os
import subprocess
import sys
import threading
from concurrent.futures import Future
from unittest import mock

from tests.support.processes import ROOT, Fleet
from tests.support.services import share_the_process
from tests.support.waiting import PATIENCE_S


class InProcessFleet(Fleet):
    """A `Fleet` that starts no process unless asked to, not even for the operator's commands."""

    is_in_process = True

    def command(self, *args, **options):
        return run_in_process(*args, *self.flags, **options)


def environment_with(**variables):
    """Within this block, Python code sees these variables too.

    `mock.patch.dict` would empty and refill the C library's environment. That crashes the process
    if another thread is reading it, as OpenSSL does for each connection.
    """
    return mock.patch.object(os, "environ", {**os.environ, **variables})


def run_in_process(*args, cwd=ROOT, **environment):
    """Like `processes.run`, for a command that ends by itself and installs no signal handler.

    It swaps the process's arguments, environment and output, so only one may run at a time.
    """
    from duplexfleet_ops.cli.main import main

    share_the_process()
    argv = ["duplexfleet", *map(str, args)]
    stdout, stderr, ending = io.StringIO(), io.StringIO(), Future()

    def run():
        try:
            main()
        except BaseException as error:
            ending.set_result(error)

    with (
        mock.patch.object(sys, "argv", argv),
        environment_with(**environment),
        contextlib.chdir(cwd),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        # The command starts an event loop, and the test's thread may be running one already.
        threading.Thread(target=run, daemon=True).start()
        if not isinstance(exited := ending.result(PATIENCE_S), SystemExit):
            raise exited
    status = exited.code or 0
    if isinstance(status, str):  # The interpreter would print it, and exit with 1.
        print(status, file=stderr)
        status = 1
    return subprocess.CompletedProcess(argv, status, stdout.getvalue(), stderr.getvalue())
