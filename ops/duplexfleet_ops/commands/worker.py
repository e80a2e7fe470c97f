"""`duplexfleet worker KIND`"""

import argparse
import logging
import os
import signal
import sys
from typing import NoReturn

import uvloop

from duplexfleet.errors import SetupError
from duplexfleet.process.lifecycle import Shutdown
from duplexfleet.process.logs import configure_logging
from duplexfleet_ops.cli import flags
from duplexfleet_ops.launch import kinds
from duplexfleet_workers.runtime.settings import WorkerSettings
from duplexfleet_workers.runtime.worker import run_worker

log = logging.getLogger(__name__)


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.add_argument(
        "kind", metavar="KIND", help="voice, lockstep, vision, video, echo, or a plug-in's kind"
    )
    given = flags.parse(parser, argv, kinds.worker_flag_groups(argv))
    kind = kinds.resolve(str(given.pop("kind")), given)
    settings = WorkerSettings.load(given)
    kinds.refuse_stray_flags(given, [kind], [settings])
    configure_logging(kind.name, settings.log_format)
    if settings.log_format == "json":
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # By default torch's threads spin between operations. On cores that are shared with anything
    # else, that makes a decoding step three to twenty times slower; sleeping costs a tenth.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # A batch's KV cache is allocated anew as callers join and leave. In small pages, that takes
    # several times as long as filling it.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # A download of weights cannot be cancelled, so until the worker installs its own handlers,
    # Ctrl-C ends the process at once.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    uvloop.run(_run_then_exit(kind, settings))


async def _run_then_exit(kind: kinds.Kind, settings: WorkerSettings) -> NoReturn:
    status, shutdown = 1, Shutdown()
    try:
        status = await run_worker(kind.name, kind.model_type, kind.settings, settings, shutdown)
    except SetupError as error:
        print(f"duplexfleet worker: {error}", file=sys.stderr)
    except Exception as error:
        # An error's text may quote a caller, so it goes into the message only if the worker has not
        # served anyone yet.
        log.exception("the worker failed%s", "" if shutdown.is_listening else f" to start: {error}")
    # A normal exit would wait for every thread, and so for ever for a model that is stuck.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
