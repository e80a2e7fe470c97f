"""`duplexfleet limits`"""

import argparse
import json
import sys

from duplexfleet.errors import excerpt
from duplexfleet.plane import controls, registry
from duplexfleet.plane.controls import MAX_SESSIONS, MAX_WAITING, MODEL_PREFIX
from duplexfleet.plane.pipe import Pipe
from duplexfleet.settings import flag_name
from duplexfleet_ops import flags, inspection, reports

_NONE = "none"
_ABOUT_NONE = f"`{_NONE}` takes a limit away, so that the gateways' own flag holds again."


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.description = f"{parser.description}. {_ABOUT_NONE}"
    for name, meaning in ((MAX_SESSIONS, "in the fleet"), (MAX_WAITING, "callers in line")):
        parser.add_argument(
            flag_name(name), type=_limit, default=argparse.SUPPRESS, metavar="N", help=meaning
        )
    parser.add_argument(
        "--model",
        type=_model_limit,
        action="append",
        default=[],
        metavar="NAME=N",
        help="sessions of one model, or of each model of a kind",
    )
    args, settings = inspection.parse(parser, argv)
    changes = {name: getattr(args, name) for name in (MAX_SESSIONS, MAX_WAITING) if name in args}
    limits = inspection.with_redis(settings, _apply, changes, dict(args.model))
    if args.json:
        fleet = {name: limits.pop(name, None) for name in (MAX_SESSIONS, MAX_WAITING)}
        models = {name.removeprefix(MODEL_PREFIX): limit for name, limit in limits.items()}
        print(json.dumps(fleet | {"models": models}, indent=2))
    else:
        rows = [{"limit": name, "value": limit} for name, limit in limits.items()]
        reports.show(rows, ("limit", "value"), False, "None is set: the gateways' flags hold.")
    return 0


async def _apply(
    pipe: Pipe, changes: dict[str, int | None], by_model: dict[str, int | None]
) -> dict[str, int]:
    adverts = [worker.advert for worker in await registry.live_workers(pipe)]
    served = {name for advert in adverts for name in (advert.kind, advert.model)}
    for name, limit in by_model.items():
        if limit is not None and name not in served:
            print(f"No live worker has the id or kind {excerpt(name)}.", file=sys.stderr)
        changes[MODEL_PREFIX + name] = limit
    await controls.change_limits(pipe, changes)
    return await controls.read_limits(pipe)


def _limit(typed: str) -> int | None:
    return None if typed.strip().lower() == _NONE else flags.count(typed, at_least=0)


def _model_limit(typed: str) -> tuple[str, int | None]:
    name, _, limit = typed.rpartition("=")
    if not name.strip() or not name.isprintable():
        raise argparse.ArgumentTypeError("give it as NAME=N, such as voice=20")
    return name.strip(), _limit(limit)
