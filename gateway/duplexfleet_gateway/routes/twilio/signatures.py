"""What is signed with Twilio's auth token: its requests to us, and our tokens for its streams."""

import base64
import hmac
from collections.abc import Iterable, Iterator
from urllib.parse import urlsplit

_DEFAULT_PORTS = {"https": ":443", "http": ":80"}
_TOKEN_SECRET_CHARS = 32


def signed_origin(
    auth_token: str,
    signature: str,
    origins: Iterable[str],
    target: str,
    form: Iterable[tuple[str, str]],
) -> str | None:
    """Return the one of `origins` at which Twilio addressed this request, or None if it did not.

    `target` is the request's path and query, exactly as they were sent.
    """
    fields = "".join(name + value for name, value in sorted(set(form)))
    for origin in origins:
        for spelling in _with_and_without_port(origin):
            digest = hmac.digest(
                auth_token.encode(), f"{spelling}{target}{fields}".encode(), "sha1"
            )
            if hmac.compare_digest(base64.b64encode(digest), signature.encode()):
                return origin
    return None


def resume_token(auth_token: str, call_id: str, session_id: str) -> str:
    """Any gateway can work out a phone call's token, so it is stored nowhere and is in no URL."""
    message = f"duplexfleet resume token\n{session_id}\n{call_id}"
    secret = hmac.digest(auth_token.encode(), message.encode(), "sha256").hex()
    return f"{session_id}.{secret[:_TOKEN_SECRET_CHARS]}"


def _with_and_without_port(origin: str) -> Iterator[str]:
    """Twilio signs some URLs with their port and some without, whichever way they were written."""
    yield origin
    try:
        parts = urlsplit(origin)
        port = parts.port
    except ValueError:
        return
    if port is None:
        yield parts._replace(netloc=parts.netloc + _DEFAULT_PORTS[parts.scheme]).geturl()
    else:
        yield parts._replace(netloc=parts.netloc.rpartition(":")[0]).geturl()
