"""Which addresses the media ports listen on, and which are announced to clients."""

import re
import socket
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address

import psutil

from duplexfleet.errors import excerpt

IpAddress = IPv4Address | IPv6Address

_MAX_ANNOUNCED = 8  # A client tries each of them, over UDP and over TCP.
_WILDCARDS = {4: ip_address("0.0.0.0"), 6: ip_address("::")}
_FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}
_WITH_PORT = re.compile(r"(?:\[(.*)\]|([^:]*))(?::([0-9]{1,5}))?")


@dataclass(frozen=True)
class Announced:
    """An address at which clients reach the media ports. With no `port`, it is the real one."""

    ip: IpAddress
    port: int | None = None


def parse_announced(listed: str) -> list[Announced]:
    """Read `--webrtc-address`, or raise a `ValueError` that says what is wrong with it."""
    announced = [_parse_one(part.strip()) for part in listed.split(",") if part.strip()]
    if len(announced) > _MAX_ANNOUNCED:
        raise ValueError(f"at most {_MAX_ANNOUNCED} addresses can be announced")
    return announced


def default_announced(host: IpAddress) -> list[Announced]:
    """The address that the gateway listens on. For a wildcard, this machine's own addresses."""
    if not host.is_unspecified:
        return [Announced(host)]
    states = psutil.net_if_stats()
    own = [
        ip_address(address.address)
        for name, addresses in psutil.net_if_addrs().items()
        if name not in states or states[name].isup
        for address in addresses
        if address.family == family_of(host)
    ]
    usable = sorted((ip for ip in own if not ip.is_link_local), key=lambda ip: ip.is_loopback)
    return [Announced(ip) for ip in usable[:_MAX_ANNOUNCED]]


def listening_addresses(host: IpAddress, announced: list[Announced]) -> list[IpAddress]:
    """One address for each IP version that is announced: `host`, if clients can reach it there.

    A gateway behind a proxy on its own machine takes HTTP on loopback, but media pass no proxy.
    """
    addresses = []
    for version in sorted({each.ip.version for each in announced}):
        is_local = all(each.ip.is_loopback for each in announced if each.ip.version == version)
        is_reachable = host.version == version and (is_local or not host.is_loopback)
        addresses.append(host if is_reachable else _WILDCARDS[version])
    return addresses


def family_of(ip: IpAddress) -> socket.AddressFamily:
    return _FAMILIES[ip.version]


def _parse_one(text: str) -> Announced:
    match = _WITH_PORT.fullmatch(text)
    host, port = (match[1] or match[2] or "", match[3]) if match else (text, None)
    try:
        ip = ip_address(host)
    except ValueError:
        raise ValueError(
            f"{excerpt(text)} is not an IP address with an optional port, "
            "as in 203.0.113.7, 203.0.113.7:8091 or [2001:db8::7]:8091"
        ) from None
    if ip.is_unspecified or ip.is_multicast or "%" in host:
        raise ValueError(f"a client cannot connect to {excerpt(host)}")
    if port is not None and not 0 < int(port) < 2**16:
        raise ValueError(f"{port} is not a port")
    return Announced(ip, None if port is None else int(port))
