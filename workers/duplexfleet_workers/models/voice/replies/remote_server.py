"""The server behind `--llm-url`: finding its API and its model, and what to tell an operator."""

import base64
import logging
import ssl
import time
from typing import Any

import httpx
from msgspec import DecodeError, Struct, json

from duplexfleet.errors import SetupError, excerpt
from duplexfleet.limits import MIB
from duplexfleet_workers.models.voice.replies.remote_errors import (
    REFUSALS,
    ServerError,
    broken,
    refusal,
    silence,
)
from duplexfleet_workers.models.voice.settings import VoiceSettings

_MAX_LIST_BYTES = 16 * MIB


class _Listed(Struct):
    id: str
    max_model_len: int | None = None  # vLLM and SGLang state it.


class _Listing(Struct):
    data: list[_Listed]


class Server:
    """Creating one blocks while the server is asked for its models, and may raise `SetupError`."""

    def __init__(self, settings: VoiceSettings) -> None:
        self._key = settings.llm_api_key.get_secret_value() if settings.llm_api_key else ""
        if not (self._key.isascii() and self._key.isprintable()):
            raise SetupError("--llm-api-key is not valid: give one line of printable ASCII")
        self._url = _parsed(settings.llm_url or "")
        self.timeout_s = settings.llm_timeout_s
        # A user, a path or a query may hold a secret.
        self._origin = f"{self._url.scheme}://{self._url.netloc.decode()}"
        logging.getLogger("httpx").setLevel(logging.WARNING)  # It logs each request's whole URL.
        headers = {"Accept-Encoding": "identity"}  # A compressor would hold tokens back.
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        self.client_options: dict[str, Any] = {
            "headers": headers,
            "follow_redirects": False,
            # Proxy variables are mostly set for downloads. SSL_CERT_FILE still counts.
            "trust_env": False,
            "verify": _trusted_certificates(),
        }
        try:
            base, listed = self._find_api(must_list=settings.model is None)
        except ServerError as error:
            raise self.setup_error(error) from None
        model = self._choose(settings.model, listed)
        self.model_id = model.id
        self.context_tokens = min(settings.context_tokens, model.max_model_len or 2**31)
        self.chat_url = self._url.copy_with(path=f"{base}/chat/completions")

    def quote(self, detail: bytes) -> str:
        """A short, printable line without credentials: servers echo those that they refuse."""
        text, url = detail[:MIB].decode(errors="replace"), self._url
        basic = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
        secrets = [self._key, url.password or url.username, basic if url.userinfo else ""]
        secrets += [value for value in url.params.values() if len(value) >= 8]
        for secret in filter(None, secrets):
            text = text.replace(secret, "***")
        return excerpt(" ".join(text[:1000].split()), 200)

    def setup_error(self, error: ServerError) -> SetupError:
        cause, status = error.cause, error.status or 0
        if status in REFUSALS:
            advice = "check --llm-api-key" if self._key else "give its key with --llm-api-key"
        else:
            cause += f" ({self.quote(error.detail)})" if error.detail else ""
            advice = "check that it is up and ready, and --llm-url, --model and --llm-timeout"
            if 300 <= status < 400:
                advice = "redirects are not followed, so give the final address as --llm-url"
        return SetupError(f"the language server at {self._origin} {cause}: {advice}")

    def _find_api(self, must_list: bool) -> tuple[str, list[_Listed]]:
        """The path that the API is under, and its models if it lists them."""
        given = self._url.path.rstrip("/").removesuffix("/chat/completions")
        bases = (
            [given] if given.endswith("/v1") else [given, f"{given}/v1"] if given else ["/v1", ""]
        )
        errors: list[ServerError] = []
        with httpx.Client(timeout=self.timeout_s, **self.client_options) as client:
            for base in bases:
                try:
                    return base, self._list_models(client, base)
                except httpx.TimeoutException:
                    raise silence(self.timeout_s) from None
                except httpx.HTTPError as error:
                    raise broken(error) from None
                except ServerError as error:
                    errors.append(error)
        for failure in errors:
            if failure.status not in (200, 404, 405):
                raise failure
        if must_list:
            raise SetupError(
                f"the server at {self._origin} has no list of models: check that --llm-url is an "
                "OpenAI-compatible API, as http://HOST:PORT/v1, or name the model with --model"
            )
        return bases[0], []

    def _list_models(self, client: httpx.Client, base: str) -> list[_Listed]:
        give_up_at = time.monotonic() + self.timeout_s
        body = bytearray()
        with client.stream("GET", self._url.copy_with(path=f"{base}/models")) as response:
            for data in response.iter_raw():
                body += data
                if len(body) > _MAX_LIST_BYTES or time.monotonic() > give_up_at:
                    raise ServerError("did not finish its list of models")
        if response.status_code != 200:
            raise refusal(response.status_code, bytes(body))
        try:
            return json.decode(body, type=_Listing).data
        except (DecodeError, UnicodeDecodeError, RecursionError):
            raise ServerError("sent no list of models", status=200) from None

    def _choose(self, wanted: str | None, listed: list[_Listed]) -> _Listed:
        if wanted is None:
            if not listed:
                message = f"the language server at {self._origin} lists no model"
                raise SetupError(f"{message}: load one there, or name one with --model")
            return listed[0]
        for model in listed:
            if model.id in (wanted, f"{wanted}:latest"):  # Ollama lists a name with its tag.
                return _Listed(wanted, model.max_model_len)
        if not listed:
            return _Listed(wanted)
        names = ", ".join(excerpt(model.id, 120) for model in listed[:8])
        names += ", ..." if len(listed) > 8 else ""
        raise SetupError(
            f"the language server at {self._origin} has no model {excerpt(wanted, 120)}: "
            f"leave --model out, or give one of {names}"
        )


def _parsed(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text)
        url.raw_host.decode().encode("idna")  # As the resolver will.
        if url.host and 0 < (url.port or 80) < 2**16:
            return url
    except (httpx.InvalidURL, UnicodeError):
        pass
    raise SetupError("--llm-url is not valid: give it as http://HOST:PORT/v1")


def _trusted_certificates() -> ssl.SSLContext:
    try:
        return httpx.create_ssl_context()
    except OSError:
        raise SetupError("no certificates could be read: check SSL_CERT_FILE") from None
