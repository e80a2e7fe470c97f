"""`duplexfleet copy --to-redis-url URL`"""

import argparse
import contextlib
import sys

from pydantic import Field

from duplexfleet import json
from duplexfleet.admin import Copy, FleetAdmin
from duplexfleet.admin.connecting import connect_to
from duplexfleet.errors import FleetError, SetupError, counted, excerpt
from duplexfleet.process.settings import Prefix, RedisSettings, Settings, Token
from duplexfleet_ops.cli import inspection


class CopySettings(Settings):
    """The target. It never gets the source's password."""

    to_redis_url: str = Field(default="", repr=False, description="as --redis-url, of the target")
    to_redis_prefix: Prefix | None = Field(
        default=None, description="the target's prefix; by default the source's"
    )
    to_redis_password: Token | None = Field(
        default=None, description="its password, in place of one in --to-redis-url"
    )


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    args, source = inspection.parse_for_redis(parser, argv, target=CopySettings)
    given = CopySettings.load(vars(args))
    if not given.to_redis_url:
        parser.error("give the fleet to copy to, as --to-redis-url")
    target = RedisSettings(
        redis_url=given.to_redis_url,
        redis_prefix=given.to_redis_prefix or source.redis_prefix,
        redis_password=given.to_redis_password,
    )
    copy = inspection.with_fleet(source, _copy, target)
    if copy.kept_limits:
        names = ", ".join(map(excerpt, copy.kept_limits))
        print(f"The target keeps its own setting of {names}.", file=sys.stderr)
    if reason := copy.not_saved_because:
        advice = "After a restart or a failover of the target, copy again."
        print(f"The revocations were not saved: {reason}. {advice}", file=sys.stderr)
    print(json.encode_indented(copy) if args.json else _summary(copy, target.redis_prefix))
    return 0


async def _copy(source: FleetAdmin, settings: RedisSettings) -> Copy:
    async with contextlib.AsyncExitStack() as stack:
        try:
            target = await stack.enter_async_context(connect_to(settings))
        except (SetupError, FleetError) as error:
            # The advice names the flag that every other command has for its one fleet.
            raise SetupError(str(error).replace("--redis-url", "--to-redis-url")) from None
        return await source.copy_to(target)


def _summary(copy: Copy, prefix: str) -> str:
    return (
        f"Copied to the prefix {prefix}: {counted(copy.added_keys, 'new key')}, "
        f"{counted(copy.revoked_keys, 'revocation')}, {counted(copy.changed_limits, 'limit')}, "
        f"and new usage of {counted(copy.tenants_with_new_usage, 'tenant')}."
    )
