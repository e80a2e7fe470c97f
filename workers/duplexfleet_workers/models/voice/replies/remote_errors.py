"""The ways in which the server behind `--llm-url` fails."""

import httpx

REFUSALS = (401, 403)


class ServerError(Exception):
    """`cause` ends a sentence about the server. `detail` is for the log, and never for a caller."""

    def __init__(self, cause: str, detail: bytes = b"", status: int | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.detail = detail
        self.status = status


def refusal(status: int, body: bytes) -> ServerError:
    what = "refused the worker's credentials" if status in REFUSALS else "answered with an error"
    return ServerError(f"{what} (HTTP {status})", body, status)


def silence(timeout_s: float) -> ServerError:
    return ServerError(f"sent nothing for {timeout_s:g} s")


def broken(error: httpx.HTTPError) -> ServerError:
    is_unreached = isinstance(error, httpx.ConnectError)
    cause = "cannot be reached" if is_unreached else "broke off the connection"
    return ServerError(cause, (str(error) or type(error).__name__).encode())
