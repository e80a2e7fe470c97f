"""The entry point. It imports only the command that is run, so `--help` is instant."""

import argparse
import importlib
import os
import sys
from typing import NoReturn

from duplexfleet.errors import FleetError, SetupError

COMMANDS = {
    "up": "run a whole fleet on this machine: Redis, a gateway and workers",
    "gateway": "run one gateway",
    "worker": "run one worker",
    "jobs": "run the jobs that POST /v1/jobs queues",
    "sessions": "list the fleet's sessions",
    "workers": "list the fleet's workers",
    "top": "watch the fleet live",
    "tail": "show a session's events in both directions, with their timing",
    "kick": "end a session",
    "drain": "move a worker's calls to other workers, and stop it",
    "limits": "show or change the fleet's limits while it runs",
    "keys": "create, list or revoke tenants' API keys",
    "usage": "show what each tenant has used",
    "copy": "copy API keys, limits and usage to another fleet, such as one on a cluster",
    "doctor": "check Redis, the workers and this machine, and say what to fix",
    "export": "write a recorded session to a file",
    "replay": "run a recording against a model, and show the differences",
    "watch": "show a video or a picture to a vision model",
    "talk": "put a spoken question to a voice or lockstep model",
    "render": "generate a video from a prompt, steered by a script",
    "bench": "measure the fleet",
}


class _PrintVersion(argparse.Action):
    """argparse's own action needs the version in advance, and looking it up slows every command."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        from importlib.metadata import version

        print(parser.prog, version("duplexfleet"))
        parser.exit()


def main() -> NoReturn:
    parser = argparse.ArgumentParser(
        prog="duplexfleet",
        description="Serve live, two-way model sessions from gateways and workers joined by Redis.",
        epilog="Each command has its own --help.",
    )
    parser.add_argument(
        "--version", action=_PrintVersion, nargs=0, help="show the version and exit"
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    name = parser.parse_args(sys.argv[1:2]).command
    command_parser = argparse.ArgumentParser(
        prog=f"duplexfleet {name}",
        description=COMMANDS[name],
        epilog="Every flag also reads DUPLEXFLEET_<FLAG> from the environment.",
        allow_abbrev=False,
    )
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime sends some by default.
    from duplexfleet.process.lifecycle import collecting_rarely

    try:
        with collecting_rarely():
            command = importlib.import_module(f"duplexfleet_ops.commands.{name}")
        status = command.main(command_parser, sys.argv[2:])
        sys.stdout.flush()
        sys.exit(status)
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        # Python flushes standard output at exit, which would raise the same error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(0)
    except (SetupError, FleetError) as error:
        sys.exit(f"duplexfleet {name}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
