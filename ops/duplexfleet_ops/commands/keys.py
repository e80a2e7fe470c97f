"""`duplexfleet keys create TENANT`, `keys list` and `keys revoke KEY`"""

import argparse
import json
import sys
import unicodedata

from duplexfleet.conversation import TRANSCRIBE
from duplexfleet.errors import SetupError, excerpt
from duplexfleet.plane import controls, tenants
from duplexfleet.plane.pipe import Pipe
from duplexfleet.plane.tenants import ApiKey
from duplexfleet_ops import flags, inspection, reports

_MAX_TENANT_CHARS = 64
_COLUMNS = "id", "tenant", "max_sessions", "connect_rate", "models", "record", "created", "revoked"
_OWN_FLAGS = {"create": ("max_sessions", "connect_rate", "models", "record"), "revoke": ("kick",)}


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("action", choices=("create", "list", "revoke"))
    parser.add_argument(
        "name", nargs="?", metavar="TENANT|KEY", help="a tenant; or to revoke, a key or its id"
    )
    create = parser.add_argument_group("create")
    create.add_argument("--max-sessions", type=flags.count, metavar="N", help="at a time")
    create.add_argument("--connect-rate", type=flags.count, metavar="N", help="sessions a minute")
    create.add_argument("--models", type=_models, metavar="A,B", help="allowed ids and kinds")
    create.add_argument("--record", action="store_true", help="record its sessions, for `export`")
    parser.add_argument("--kick", action="store_true", help="with revoke: end its open sessions")
    args, settings = inspection.parse(parser, argv)
    if args.name is None and args.action != "list":
        parser.error("create needs a tenant's name, and revoke a key's id")
    for action, names in _OWN_FLAGS.items():
        if action != args.action and (stray := next(filter(vars(args).get, names), None)):
            parser.error(f"--{stray.replace('_', '-')} is a flag of `keys {action}`")
    actions = {"create": _create, "list": _list, "revoke": _revoke}
    inspection.with_redis(settings, actions[args.action], args)
    return 0


async def _create(pipe: Pipe, args: argparse.Namespace) -> None:
    tenant = _tenant(args.name)
    is_first = not await tenants.has_keys(pipe)
    limits = args.max_sessions or 0, args.connect_rate or 0, args.models or ()
    text, key = await tenants.create_key(pipe, tenant, *limits, args.record)
    print(json.dumps(_row(key) | {"key": text}, indent=2) if args.json else text)
    print(f"Key {key.id} of {tenant}. It cannot be shown again.", file=sys.stderr)
    if is_first:
        print("From now on every client needs a key, or the operator's token.", file=sys.stderr)


async def _list(pipe: Pipe, args: argparse.Namespace) -> None:
    tenant = args.name and _tenant(args.name)
    rows = [_row(key) for key in await tenants.all_keys(pipe) if tenant in (None, key.tenant)]
    reports.show(rows, _COLUMNS, args.json, "There are no keys.")


async def _revoke(pipe: Pipe, args: argparse.Namespace) -> None:
    key_id = tenants.key_id_in(name := args.name.strip()) or name
    if (key := next((k for k in await tenants.all_keys(pipe) if k.id == key_id), None)) is None:
        raise SetupError(f"no key has the id {excerpt(key_id, 12)}: see `duplexfleet keys list`")
    key = await tenants.revoke_key(pipe, key)
    sessions = await controls.sessions_of_key(pipe, key.id)
    for session in sessions if args.kick else ():
        await controls.kick(pipe, session)
    fate = "were ended" if args.kick else "go on, unless you add --kick"
    summary = f"{key.id} is revoked." + f" Its {len(sessions)} sessions {fate}." * bool(sessions)
    print(json.dumps(_row(key), indent=2) if args.json else summary)


def _row(key: ApiKey) -> dict[str, object]:
    return {
        "id": key.id,
        "tenant": key.tenant,
        "max_sessions": key.max_sessions or None,
        "connect_rate": key.connects_per_minute or None,
        "models": key.models,
        "record": key.is_recorded,
        "created": reports.timestamp(key.created_at),
        "revoked": reports.timestamp(key.revoked_at),
    }


def _tenant(typed: str) -> str:
    name = unicodedata.normalize("NFC", typed.strip())
    if not (0 < len(name) <= _MAX_TENANT_CHARS and name.isprintable()):
        raise SetupError(f"a tenant's name is 1 to {_MAX_TENANT_CHARS} printable characters")
    return name


def _models(listed: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(filter(None, map(str.strip, listed.split(",")))))
    if not names or not all(map(str.isprintable, names)):
        raise argparse.ArgumentTypeError("name at least one model's id or kind")
    if TRANSCRIBE in names:  # A session may turn from transcribing to talking.
        raise argparse.ArgumentTypeError(f"{TRANSCRIBE} is another name for voice: allow that")
    return names
