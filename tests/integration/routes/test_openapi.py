"""`/openapi.json` is valid, covers every HTTP route, and is true of real requests and answers."""

import re

import httpx
import pytest
from fastapi.routing import APIRoute
from openapi_spec_validator import validate

from duplexfleet.media.decoders.pool import DecoderPool
from duplexfleet_gateway.app import routers_of
from duplexfleet_gateway.dialects.values import Value
from duplexfleet_gateway.routes.audio.parsing import speech_request, transcription_request
from duplexfleet_gateway.routes.jobs.service import JobService
from duplexfleet_gateway.session.gateway import Gateway
from duplexfleet_gateway.settings import GatewaySettings
from tests.support.audio_files import encoded
from tests.support.audio_routes import TONES, levels
from tests.support.jobs import TOKEN, Jobs, new_key
from tests.support.openapi import Document
from tests.support.running import PLAIN_HTTP

WAV = encoded(levels(3), 16_000, "wav-16-bit")


@pytest.fixture(scope="module")
def gateway(module_fleet):
    module_fleet.worker(*TONES)
    module_fleet.runner()
    return module_fleet.gateway("--auth-token", TOKEN)


@pytest.fixture
def document(gateway):
    return Document(gateway)


@pytest.fixture
def client(gateway, document):
    """Each of its requests is checked against the document."""
    with httpx.Client(
        base_url=gateway.url.replace("ws", "http"),
        headers={"Authorization": f"Bearer {TOKEN}"},
        event_hooks={"response": [document.check]},
        **PLAIN_HTTP,
    ) as client:
        yield client


def test_it_is_valid_and_has_every_route(document):
    validate(document.content)
    settings = GatewaySettings()
    routers = routers_of(Gateway(settings), JobService(settings), DecoderPool(settings))
    served = set()
    for route in (route for router in routers for route in router.routes):
        if isinstance(route, APIRoute):
            served |= {(method, route.path_format) for method in route.methods}
        else:
            assert re.search(rf"`{route.path}`: A ", document.content["info"]["description"])
    described = {(method, path) for method, path, _ in document.operations()}
    assert described == served - {("GET", "/v1/models/")}


def test_it_leaves_out_what_is_not_served_and_has_no_page_of_its_own(fleet):
    gateway = fleet.gateway("--no-playground")
    paths = Document(gateway).content["paths"]
    assert "/v1/jobs" in paths
    assert [path for path in paths if path == "/" or path.startswith("/v1/fleet")] == []
    assert [gateway.get(path).status_code for path in ("/docs", "/redoc")] == [404, 404]


def test_a_route_refuses_exactly_the_credentials_that_it_does_not_list(
    module_fleet, document, client
):
    key = new_key(module_fleet, "acme")[0]
    for method, path, operation in document.operations():
        url, schemes = re.sub(r"\{\w+\}", "none", path), operation["security"] or [{}]
        anonymous = client.request(method, url, headers={"Authorization": ""})
        assert (anonymous.status_code == 401) == ({} not in schemes), path
        tenants = client.request(method, url, headers={"Authorization": f"Bearer {key}"})
        assert (tenants.status_code == 403) == (schemes == [{"operatorToken": []}]), path


def test_real_answers_conform(gateway, document, client):
    def succeeds(method, path, **options):
        return client.request(method, path, **options).raise_for_status()

    for path in ["/", "/web/main.js", "/health", "/ready?allow_full", "/metrics", "/openapi.json"]:
        succeeds("GET", path)
    for path in "caller", "models", "models/tones":
        succeeds("GET", f"/v1/{path}")

    expiry = {"expires_after": {"anchor": "created_at", "seconds": 60}}
    voice = {"audio": {"output": {"voice": "nobody"}}}
    minted = succeeds("POST", "/v1/realtime/client_secrets", json=expiry | {"session": voice})
    assert minted.json()["warnings"]
    for path in "sessions", "transcription_sessions":
        succeeds("POST", f"/v1/realtime/{path}", json={"client_secret": expiry})

    for fields in {}, {"response_format": "wav"}, {"stream_format": "sse"}:
        succeeds("POST", "/v1/audio/speech", json={"input": "Hi."} | fields)
    formats = [{"response_format": name} for name in ("json", "verbose_json", "srt", "vtt")]
    for fields in *formats, {"stream": "true"}:
        succeeds("POST", "/v1/audio/transcriptions", data=fields, files={"file": WAV})

    job = succeeds("POST", "/v1/jobs", files={"file": WAV}).headers["Location"]
    assert client.get(job.replace("job_", "job_0")).status_code == 404
    with Jobs(gateway) as jobs:
        jobs.result(job.rpartition("/")[2])
    for path in job, f"{job}/result", "/v1/jobs?limit=1":
        succeeds("GET", path)
    succeeds("DELETE", job)
    render = {"prompt": "a lake", "size": "64x48", "seconds": 1}
    job = succeeds("POST", "/v1/jobs", json=render).headers["Location"]
    assert client.get(f"{job}/result").status_code == 409
    succeeds("POST", f"{job}/cancel")

    # The tests of the operator's routes, WebRTC, phones and Live check those.
    ours = {
        each["operationId"]
        for *_, each in document.operations()
        if each["tags"] not in (["fleet"], ["webrtc"], ["phones"], ["live"])
    }
    assert document.answered == ours


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/audio/speech", {}),
        ("/v1/audio/speech", {"input": "Hi.", "speed": 5}),
        ("/v1/audio/speech", {"input": "Hi.", "response_format": "midi"}),
        ("/v1/jobs", {"prompt": "a lake", "size": "64x48x"}),
        ("/v1/jobs", {"prompt": "a lake", "colour": "blue"}),
        ("/v1/jobs", {"type": "transcribe"}),
        ("/v1/realtime/client_secrets", {"expires_after": {"seconds": 1}}),
    ],
)
def test_the_schema_and_the_route_both_refuse_a_bad_body(document, client, path, body):
    content = document.content["paths"][path]["post"]["requestBody"]["content"]
    assert document.errors_in(body, content["application/json"]["schema"])
    assert client.post(path, json=body).status_code == 400


def test_the_audio_routes_read_each_described_field_up_to_its_described_bound(document):
    def example(schema):
        if schema.get("type") == "array":
            return [example(schema["items"])]
        plain = "false" if schema.get("type") == "boolean" else "en"
        return schema.get("maximum") or schema.get("enum", [plain])[0]

    def examples(name):
        fields = document.content["components"]["schemas"][name]["properties"]
        return {field: example(schema) for field, schema in fields.items()}

    assert speech_request(Value(examples("SpeechBody"), "")).ignored == ()
    form = examples("TranscriptionForm")
    lists = {name[:-2]: value for name, value in form.items() if name.endswith("[]")}
    fields = {name: str(value) for name, value in form.items() if name not in ("file", "language")}
    assert transcription_request(fields, lists).ignored == ()
