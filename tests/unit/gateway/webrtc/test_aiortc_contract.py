"""What the transport needs of aiortc's private names. Check here first after changing its version.

The calls in test_calls.py show that these names still behave as the transport expects.
"""

import ast
import inspect
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from aiortc import RTCCertificate, RTCDtlsTransport, RTCRtpReceiver, RTCSctpTransport

from duplexfleet_gateway.transports.webrtc import aiortc_internals
from duplexfleet_gateway.transports.webrtc.aiortc_internals import DtlsSession
from tests.support.media_server import connected, media_server, until_gone

METHODS = {
    (RTCCertificate, "_create_ssl_context"): ["srtp_profiles"],
    (RTCDtlsTransport, "_set_role"): ["role"],
    (RTCRtpReceiver, "_handle_rtp_packet"): ["packet", "arrival_time_ms"],
    (RTCSctpTransport, "_handle_data"): ["data"],
    (RTCSctpTransport, "_handle_disconnect"): [],
    (RTCSctpTransport, "_receive_data_chunk"): ["chunk"],
    (RTCSctpTransport, "_send_chunk"): ["chunk", "verification_tag"],
    (RTCSctpTransport, "_update_rto"): ["R"],
}
DTLS_ATTRIBUTES = {"_rx_srtp", "_ssl", "_task", "_tx_srtp"}
SCTP_ATTRIBUTES = {"_advertised_rwnd", "_data_channel_queue", "_outbound_queue", "_sent_queue"}
SCTP_ATTRIBUTES |= {"_inbound_streams", "_inbound_streams_max", "_outbound_streams_count"}
SCTP_ATTRIBUTES |= {"_rto", "_rttvar", "_srtt"}
MODULE = Path(aiortc_internals.__file__)


def test_the_installed_versions_are_the_pinned_ones():
    project = tomllib.loads((Path(__file__).parents[4] / "pyproject.toml").read_text())["project"]
    installed = [f"{name}=={version(name)}" for name in ("aioice", "aiortc")]
    assert project["optional-dependencies"]["webrtc"] == installed


@pytest.mark.parametrize(("owner", "name"), METHODS)
def test_a_method_takes_what_it_is_given(owner, name):
    assert list(inspect.signature(getattr(owner, name)).parameters)[1:] == METHODS[owner, name]


async def test_the_attributes_exist_and_none_of_ours_replaces_one():
    dtls = DtlsSession(print, True, print)
    theirs = set(vars(RTCSctpTransport(dtls.transport)))
    assert set(vars(dtls.transport)) >= DTLS_ATTRIBUTES
    assert theirs >= SCTP_ATTRIBUTES
    assert not theirs & {"_has_room", "_on_progress"}


async def test_dtls_is_capped_and_a_fatal_alert_ends_the_call():
    async with media_server() as server, connected(server) as (call, transport):
        client = call.channel.transport.transport
        assert client._ssl.get_protocol_version_name() == "DTLSv1.2"
        transport._dtls.transport._ssl.set_shutdown(2)  # OpenSSL does this at a fatal alert.
        call.send("anything")
        await until_gone(transport)


def test_no_other_module_uses_a_private_name_of_another_object():
    for path in set(MODULE.parent.glob("*.py")) - {MODULE}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and node.attr.startswith("_"):
                assert ast.unparse(node.value) == "self", f"{path.name}:{node.lineno}"
