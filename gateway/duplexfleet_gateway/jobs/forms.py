"""A multipart form, read as it arrives. Only its text fields are kept: its file is passed on."""

import logging

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from duplexfleet.errors import Code, FleetError, excerpt
from duplexfleet.limits import KIB

FILE = "file"
MAX_TEXT_BYTES = 128 * KIB  # Of a request, beside its file.

_MAX_PARTS = 32

logging.getLogger("python_multipart").setLevel(logging.ERROR)  # Its warnings quote the body.


class Form:
    def __init__(self, boundary: bytes, max_file_bytes: int) -> None:
        self.file_bytes: int | None = None  # `None` if there is no file.
        self.file_name = self.file_type = ""
        self._max_file_bytes = max_file_bytes
        self._body_bytes = 0
        self._parts: dict[str, bytearray] = {}
        self._part = bytearray()
        self._headers: dict[bytes, bytes] = {}
        self._header_name = self._header_value = b""
        self._has_ended = False
        if not boundary:
            raise _malformed("its Content-Type names no boundary")
        try:
            self._parser = MultipartParser(
                boundary,
                {
                    "on_header_field": self._on_header_name,
                    "on_header_value": self._on_header_value,
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._on_part,
                    "on_part_data": lambda data, start, end: self._part.extend(data[start:end]),
                    "on_end": self._on_end,
                },
            )
        except FormParserError:
            raise _malformed("its boundary is not valid") from None

    def feed(self, chunk: bytes) -> bytes:
        """Take the next bytes of the body, and return the next of the file."""
        try:
            self._parser.write(chunk)
        except FormParserError:
            raise _malformed("it does not follow its boundary") from None
        self._body_bytes += len(chunk)
        data = b""
        if (file := self._parts.get(FILE)) is not None:
            data, file[:] = bytes(file), b""
            self.file_bytes = (self.file_bytes or 0) + len(data)
        if (self.file_bytes or 0) > self._max_file_bytes:
            raise too_large(self._max_file_bytes)
        if self._body_bytes - (self.file_bytes or 0) > MAX_TEXT_BYTES:
            message = f"beside `file`, the form is over the limit of {MAX_TEXT_BYTES} bytes"
            raise FleetError(Code.MESSAGE_TOO_LARGE, message)
        return data

    def fields(self) -> dict[str, str]:
        """Call it once the whole body has been fed."""
        if not self._has_ended:
            raise _malformed("it is cut short")
        return {name: _text(name, part) for name, part in self._parts.items() if name != FILE}

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def _on_header_end(self) -> None:
        self._headers[self._header_name.lower()] = self._header_value
        self._header_name = self._header_value = b""

    def _on_part(self) -> None:
        headers, self._headers = self._headers, {}
        _, options = parse_options_header(headers.get(b"content-disposition"))
        name = options.get(b"name", b"").decode(errors="replace")
        if not name or len(self._parts) == _MAX_PARTS:
            raise _malformed(f"it may have {_MAX_PARTS} parts, each with a name")
        if name in self._parts:
            raise FleetError(Code.INVALID_EVENT, f"{excerpt(name)} is given twice", excerpt(name))
        self._part = self._parts[name] = bytearray()
        if name == FILE:
            self.file_name = options.get(b"filename", b"").decode(errors="replace")
            self.file_type = headers.get(b"content-type", b"").decode(errors="replace")

    def _on_end(self) -> None:
        self._has_ended = True


def too_large(max_file_bytes: int) -> FleetError:
    message = f"the file is over the limit of {max_file_bytes} bytes"
    return FleetError(Code.MESSAGE_TOO_LARGE, message, FILE)


def _text(name: str, part: bytearray) -> str:
    try:
        return part.decode("utf-8-sig")
    except UnicodeError:
        message = f"{excerpt(name)} must be UTF-8 text; a file goes in the field `file`"
        raise FleetError(Code.INVALID_EVENT, message, excerpt(name)) from None


def _malformed(reason: str) -> FleetError:
    return FleetError(Code.INVALID_EVENT, f"the body is not a valid multipart form: {reason}")
