"""The secret with which a client takes its session to another connection."""

import hashlib
import re
import secrets
from typing import Self

from duplexfleet.errors import Code, FleetError

INVALID_TOKEN_MESSAGE = "the resume token is not one that this route has given out"

_TOKEN = re.compile(r"([0-9a-f]{32})\.[0-9a-f]{32}")


def session_of_token(text: str) -> str:
    """The id of the session that a resume token is for. It is empty if `text` is not a token."""
    return match[1] if (match := _TOKEN.fullmatch(text)) else ""


class ResumeToken:
    """A session's id and a random secret.

    The session's record has only `digest`. That covers the dialect and the tenant too, so a token
    is good only on the same route and for the same tenant. Malformed text raises `FleetError`.
    """

    def __init__(self, dialect: str, tenant: str, text: str) -> None:
        self.text = text
        self.session = session_of_token(self.text)
        if not self.session:
            raise FleetError(Code.INVALID_RESUME_TOKEN, INVALID_TOKEN_MESSAGE)
        self.digest = hashlib.sha256(f"{dialect} {self.text}{tenant}".encode()).hexdigest()

    @classmethod
    def new(cls, dialect: str, tenant: str, session_id: str) -> Self:
        return cls(dialect, tenant, f"{session_id}.{secrets.token_hex(16)}")
