"""API keys and client secrets. Redis has only their digests, so a copy of it opens no session.

Both have 128 random bits or more, which nobody can guess. So a plain hash is enough, with no salt
and no slow key derivation.
"""

import hashlib
import hmac
import re
import secrets
import time
from dataclasses import dataclass

import msgspec
from msgspec import Struct, structs

from duplexfleet import json
from duplexfleet.errors import Code, FleetError
from duplexfleet.limits import MIB
from duplexfleet.plane.redis.connection import PipelinedConnection
from duplexfleet.plane.tenants import saving, scripts

VERSION = 1
MAX_SECRETS_PER_KEY = 10_000
_SECRET_BYTES_PER_KEY = 32 * MIB

_KEY = re.compile(r"dfk_([0-9a-f]{12})_[0-9a-f]{48}")
_SECRET = re.compile(r"ek_[0-9a-f]{48}")


class ApiKey(Struct, frozen=True, omit_defaults=True):
    """A stored format, which `admit.lua` reads too. A limit that is 0 or None is no limit."""

    version: int
    id: str
    digest: str
    tenant: str
    created_at: int  # In milliseconds, as is `revoked_at`.
    max_sessions: int = 0
    connects_per_minute: int = 0
    models: tuple[str, ...] | None = None  # Ids and kinds.
    is_recorded: bool = False
    revoked_at: int = 0


class _ClientSecret(Struct, frozen=True):
    """A stored format."""

    version: int
    key: str  # The id of the API key that minted it. It is empty if the operator did.
    session_json: bytes


@dataclass(frozen=True)
class Caller:
    """Who is calling. With no key it is the operator, or anyone in a fleet that is open to all."""

    key: ApiKey | None = None
    secret_digest: str = ""  # Set if it came with a client secret, which only opens sessions.
    session_json: bytes = b""  # The session settings that its secret was minted with.
    is_anonymous: bool = False  # It has no credential, and is not taken for the operator.

    @property
    def is_operator(self) -> bool:
        return not (self.key or self.secret_digest or self.is_anonymous)

    @property
    def tenant(self) -> str:
        return self.key.tenant if self.key else ""


OPERATOR = Caller()
ANONYMOUS = Caller(is_anonymous=True)


def is_credential(text: str) -> bool:
    """Whether the text has the form of an API key or a client secret."""
    return bool(_KEY.fullmatch(text) or _SECRET.fullmatch(text))


def key_id_in(text: str) -> str | None:
    return match[1] if (match := _KEY.fullmatch(text)) else None


class CredentialStore:
    """Makes, finds and revokes API keys and client secrets. It caches nothing."""

    def __init__(self, connection: PipelinedConnection) -> None:
        self._connection = connection

    @property
    def _api_keys(self) -> str:
        return self._connection.keys("api_keys")

    async def create_key(
        self,
        tenant: str,
        max_sessions: int = 0,
        connects_per_minute: int = 0,
        models: tuple[str, ...] = (),
        is_recorded: bool = False,
    ) -> tuple[str, ApiKey]:
        """Return the key's text, which is not stored and cannot be had again, and its record."""
        key_id = secrets.token_hex(6)
        text = f"dfk_{key_id}_{secrets.token_hex(24)}"
        limits = max_sessions, connects_per_minute, models or None
        key = ApiKey(VERSION, key_id, _digest(text), tenant, _now_ms(), *limits, is_recorded)
        await self._connection.command("HSET", self._api_keys, key.id, json.encode(key))
        return text, key

    async def revoke_key(self, key: ApiKey) -> ApiKey:
        """The record stays, so that revoking the last key does not open the fleet to everyone."""
        revoked = structs.replace(key, revoked_at=key.revoked_at or _now_ms())
        await scripts.store_revocation(self._connection, key.id, json.encode(revoked))
        return revoked

    async def save_revocation(self, key: ApiKey) -> None:
        """Raise `NotSavedError` unless the key will stay revoked after a crash or a failover."""
        await saving.save(self._connection)
        if await self.find_key(key.id):
            raise saving.NotSavedError("Redis has lost it already, so revoke the key again")

    async def all_keys(self) -> list[ApiKey]:
        stored = await self._connection.command("HVALS", self._api_keys)
        keys = (msgspec.json.decode(value, type=ApiKey) for value in stored)
        return sorted(keys, key=lambda key: (key.tenant, key.created_at))

    async def has_keys(self) -> bool:
        return bool(await self._connection.command("EXISTS", self._api_keys))

    async def find_key(self, key_id: str) -> ApiKey | None:
        """A key that has been revoked is not found."""
        stored = await self._connection.command("HGET", self._api_keys, key_id)
        key = msgspec.json.decode(stored, type=ApiKey) if stored else None
        return key if key and not key.revoked_at else None

    async def mint_secret(
        self, caller: Caller, life_s: int, session_json: bytes, operator_token: str
    ) -> tuple[str, int]:
        """Return the secret's text, and when it expires in seconds since the epoch.

        A secret that the operator mints has no API key that could be revoked. It is hashed together
        with the operator's token instead, so changing that token makes it invalid.
        """
        text, key_id = f"ek_{secrets.token_hex(24)}", caller.key.id if caller.key else ""
        stored = msgspec.msgpack.encode(_ClientSecret(VERSION, key_id, session_json))
        limit = min(MAX_SECRETS_PER_KEY, _SECRET_BYTES_PER_KEY // len(stored))
        expires_at_ms = await scripts.store_secret(
            self._connection,
            _digest(text if key_id else text + operator_token),
            stored,
            key_id=key_id,
            life_ms=life_s * 1000,
            max_secrets=limit,
        )
        if expires_at_ms is None:
            message = f"this key is at its limit of {limit} unexpired client secrets of this size"
            raise FleetError(Code.RATE_LIMITED, message)
        return text, expires_at_ms // 1000

    async def identify(
        self, credential: str, operator_token: str = "", resumed_session: str = ""
    ) -> Caller | None:
        """A secret that has expired is still good for resuming the session that it opened."""
        digest = _digest(credential)
        if key_id := key_id_in(credential):
            key = await self.find_key(key_id)
            return Caller(key) if key and hmac.compare_digest(key.digest, digest) else None
        if not _SECRET.fullmatch(credential):
            return None
        if (secret := await self._find_secret(digest, resumed_session)) and secret.key:
            key = await self.find_key(secret.key)
            return Caller(key, digest, secret.session_json) if key else None
        digest = _digest(credential + operator_token)
        secret = await self._find_secret(digest, resumed_session)
        return Caller(None, digest, secret.session_json) if secret and not secret.key else None

    async def _find_secret(self, digest: str, resumed_session: str) -> _ClientSecret | None:
        connection = self._connection
        if stored := await connection.command("GET", connection.keys("secret", digest)):
            return msgspec.msgpack.decode(stored, type=_ClientSecret)
        if not resumed_session:
            return None
        partition = connection.partition(resumed_session)
        session_key = partition.keys("session", resumed_session)
        opened_with, key_id = await partition.command("HMGET", session_key, "secret_digest", "key")
        if opened_with != digest.encode():
            return None
        return _ClientSecret(VERSION, (key_id or b"").decode(), b"")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _now_ms() -> int:
    return time.time_ns() // 1_000_000
