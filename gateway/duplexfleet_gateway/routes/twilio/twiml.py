"""The webhook's answers, in Twilio's markup."""

from collections.abc import Mapping
from xml.etree.ElementTree import Element, SubElement, tostring

# Twilio reads these from a URL's fragment: it tries again if it meets a gateway that has died.
_RETRIES = "#rc=5&rp=all"


def connect(
    stream_url: str, parameters: Mapping[str, str], next_url: str, pauses_first: bool
) -> bytes:
    """Open a stream. Once that has closed with the caller still there, Twilio asks `next_url`."""
    response = Element("Response")
    if pauses_first:
        _pause(response)
    stream = SubElement(SubElement(response, "Connect"), "Stream", url=stream_url)
    for name, value in parameters.items():
        SubElement(stream, "Parameter", name=name, value=value)
    return _redirected(response, next_url)


def retry(next_url: str) -> bytes:
    response = Element("Response")
    _pause(response)
    return _redirected(response, next_url)


def hang_up(apology: str = "") -> bytes:
    response = Element("Response")
    if apology:
        SubElement(response, "Say").text = apology
    SubElement(response, "Hangup")
    return _encoded(response)


def _pause(response: Element) -> None:
    SubElement(response, "Pause", length="1")


def _redirected(response: Element, url: str) -> bytes:
    SubElement(response, "Redirect", method="POST").text = url + _RETRIES
    return _encoded(response)


def _encoded(response: Element) -> bytes:
    encoded: bytes = tostring(response, "utf-8", xml_declaration=True)
    return encoded
