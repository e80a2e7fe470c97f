"""API keys and client secrets. Redis has only their digests, so a copy of it opens no session.

Both are 128 random bits or more, so a plain hash is enough: there is nothing to guess from.
"""

import hashlib
import hmac
import re
import secrets
import time
from dataclasses import dataclass

import msgspec
from msgspec import Struct, structs

from duplexfleet.errors import Code, FleetError
from duplexfleet.limits import MIB
from duplexfleet.plane import scripts
from duplexfleet.plane.pipe import Pipe

VERSION = 1
MAX_SECRETS_PER_KEY = 10_000
_SECRET_BYTES_PER_KEY = 32 * MIB

_KEY = re.compile(r"dfk_([0-9a-f]{12})_[0-9a-f]{48}")
_SECRET = re.compile(r"ek_[0-9a-f]{48}")


class ApiKey(Struct, frozen=True, omit_defaults=True):
    """A stored format, which `admit.lua` reads too. What is 0 or empty is no limit."""

    version: int
    id: str
    digest: str
    tenant: str
    created_at: int
    max_sessions: int = 0
    connects_per_minute: int = 0
    models: tuple[str, ...] | None = None  # Ids and kinds.
    is_recorded: bool = False
    revoked_at: int = 0


class _Secret(Struct, frozen=True):
    """A stored format."""

    version: int
    key: str  # Empty if the operator minted it.
    session_json: bytes


@dataclass(frozen=True)
class Caller:
    """With no key, it is the operator, or anyone at all in a fleet that asks for no credential."""

    key: ApiKey | None = None
    secret_digest: str = ""  # If it came with a client secret, which is good only for sessions.
    session_json: bytes = b""  # The settings that its secret was minted with.

    @property
    def tenant(self) -> str:
        return self.key.tenant if self.key else ""


OPERATOR = Caller()


async def create_key(
    pipe: Pipe,
    tenant: str,
    max_sessions: int = 0,
    connects_per_minute: int = 0,
    models: tuple[str, ...] = (),
    is_recorded: bool = False,
) -> tuple[str, ApiKey]:
    """The text is known only here."""
    key_id = secrets.token_hex(6)
    text = f"dfk_{key_id}_{secrets.token_hex(24)}"
    limits = max_sessions, connects_per_minute, models or None
    key = ApiKey(VERSION, key_id, _digest(text), tenant, _now_ms(), *limits, is_recorded)
    await _store(pipe, key)
    return text, key


async def revoke_key(pipe: Pipe, key: ApiKey) -> ApiKey:
    """Its record stays, so that revoking the last key does not open the fleet to everyone."""
    revoked = structs.replace(key, revoked_at=key.revoked_at or _now_ms())
    await _store(pipe, revoked)
    return revoked


async def all_keys(pipe: Pipe) -> list[ApiKey]:
    stored = await pipe.command("HVALS", pipe.keys("keys"))
    keys = (msgspec.json.decode(value, type=ApiKey) for value in stored)
    return sorted(keys, key=lambda key: (key.tenant, key.created_at))


async def has_keys(pipe: Pipe) -> bool:
    return bool(await pipe.command("EXISTS", pipe.keys("keys")))


async def find_key(pipe: Pipe, key_id: str) -> ApiKey | None:
    """Only one that is not revoked."""
    stored = await pipe.command("HGET", pipe.keys("keys"), key_id)
    key = msgspec.json.decode(stored, type=ApiKey) if stored else None
    return key if key and not key.revoked_at else None


def is_ours(credential: str) -> bool:
    """Whether it has the form of a key or a secret."""
    return bool(_KEY.fullmatch(credential) or _SECRET.fullmatch(credential))


def key_id_in(text: str) -> str | None:
    return match[1] if (match := _KEY.fullmatch(text)) else None


async def mint_secret(
    pipe: Pipe, caller: Caller, life_s: int, session_json: bytes, operator_token: str
) -> tuple[str, int]:
    """Return its text, and when it expires in seconds since the epoch.

    One that belongs to no key is hashed with the operator's token, and so dies with that token.
    """
    text, key_id = f"ek_{secrets.token_hex(24)}", caller.key.id if caller.key else ""
    stored = msgspec.msgpack.encode(_Secret(VERSION, key_id, session_json))
    digest = _digest(text if key_id else text + operator_token)
    limit = min(MAX_SECRETS_PER_KEY, _SECRET_BYTES_PER_KEY // len(stored))
    expires_at_ms = await pipe.script(scripts.MINT, digest, stored, key_id, life_s * 1000, limit)
    if not expires_at_ms:
        message = f"this key is at its limit of {limit} unexpired client secrets of this size"
        raise FleetError(Code.RATE_LIMITED, message)
    return text, expires_at_ms // 1000


async def identify(
    pipe: Pipe, credential: str, operator_token: str = "", resumed_session: str = ""
) -> Caller | None:
    """A secret that has expired is still good for resuming the session that it opened."""
    digest = _digest(credential)
    if key_id := key_id_in(credential):
        key = await find_key(pipe, key_id)
        return Caller(key) if key and hmac.compare_digest(key.digest, digest) else None
    if not _SECRET.fullmatch(credential):
        return None
    if (secret := await _find_secret(pipe, digest, resumed_session)) and secret.key:
        key = await find_key(pipe, secret.key)
        return Caller(key, digest, secret.session_json) if key else None
    digest = _digest(credential + operator_token)
    secret = await _find_secret(pipe, digest, resumed_session)
    return Caller(None, digest, secret.session_json) if secret and not secret.key else None


async def _find_secret(pipe: Pipe, digest: str, resumed_session: str) -> _Secret | None:
    if stored := await pipe.command("GET", pipe.keys("secret", digest)):
        return msgspec.msgpack.decode(stored, type=_Secret)
    fields = pipe.keys("session", resumed_session), "secret_digest", "key"
    opener, key_id = await pipe.command("HMGET", *fields)
    return _Secret(VERSION, (key_id or b"").decode(), b"") if opener == digest.encode() else None


async def _store(pipe: Pipe, key: ApiKey) -> None:
    await pipe.command("HSET", pipe.keys("keys"), key.id, msgspec.json.encode(key))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _now_ms() -> int:
    return time.time_ns() // 1_000_000
