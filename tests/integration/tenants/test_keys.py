"""API keys and client secrets: their limits, the isolation of tenants, and their usage."""

import asyncio
import contextlib
import json
import time
from collections import Counter

import httpx
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duplexfleet.plane.tenants import credentials
from tests.support.duplex import MIRROR, call, sweep
from tests.support.duplex_oracle import client_of
from tests.support.processes import PLAIN_HTTP
from tests.support.realtime import plain_call, sdk_call
from tests.support.tenants import MUTE, bearing, new_key, outcome
from tests.support.video import ROUTE, SMALL
from tests.support.waiting import PATIENCE_S, eventually
from tests.support.wire import b64, dial, spoken

TOKEN = "operator-token"
ECHO = "/v1/mage-vl/duplex"


@pytest.fixture(scope="module")
def module_fleet(module_fleet_on_each):
    return module_fleet_on_each


@pytest.fixture(scope="module")
def gateways(module_fleet):
    kinds = ("echo",), MIRROR, MUTE, ("video", "--model", "preview")
    workers = [module_fleet.worker(*kind, wait=False) for kind in kinds]
    gateways = [module_fleet.gateway("--auth-token", TOKEN) for _ in range(2)]
    for worker in workers:
        worker.wait_for_line("serving ")
    return gateways


def sdk(gateway, key):
    base_url = gateway.url.replace("ws", "http") + "/v1"
    client = httpx.Client(**PLAIN_HTTP)
    return openai.OpenAI(base_url=base_url, api_key=key, max_retries=0, http_client=client)


def secrets_in(fleet):
    return b"".join(key.encode() + fleet.redis.client.get(key) for key in fleet.keys("secret:*"))


async def test_a_key_is_made_listed_used_and_revoked(module_fleet, gateways):
    tenant, command = "[b]Équipe <1>", module_fleet.command
    made = command("keys", "create", f" {tenant} ", "--max-sessions", 3, "--models", "echo, voice")
    key = made.stdout.strip()
    (listed,) = json.loads(command("keys", "list", tenant, "--json").stdout)
    assert (listed["max_sessions"], listed["models"]) == (3, ["echo", "voice"])
    stored = module_fleet.redis.client.hget(module_fleet.key("api_keys"), listed["id"])
    assert key[-48:] not in stored.decode() + json.dumps(listed)
    assert await outcome(gateways[0], key[:-1] + ("0" if key[-1] != "0" else "1")) == 403
    async with dial(gateways[0], model="echo", options=bearing(key)) as wire:
        assert "Ended: 1 session." in command("keys", "revoke", listed["id"], "--kick").stdout
        assert (await wire.rest())[-1]["code"] == "kicked"
    assert [await outcome(gateway, key) for gateway in gateways] == [403, 403]
    (row,) = [line for line in command("keys", "list").stdout.splitlines() if tenant in line]
    assert row.count("Z") == 2
    assert await outcome(gateways[0], TOKEN) == "admitted"
    assert key not in gateways[0].log


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("create", "a\nb"), "printable"),
        (("create", "a", "--max-sessions", "0"), "1 or more"),
        (("revoke", "nobody"), "no key has the id nobody"),
    ],
)
def test_a_mistake_is_named(module_fleet, args, message):
    result = module_fleet.command("keys", *args)
    assert (result.returncode > 0, message in result.stderr) == (True, True)


async def test_the_first_key_closes_an_open_fleet_for_good(fleet):
    fleet.worker("echo")
    gateway = fleet.gateway()
    assert await outcome(gateway, "sk-a-dummy") == "admitted"
    assert await outcome(gateway, f"ek_{'0' * 48}") == 403
    secret = post(gateway, b"").json()["value"]
    assert await outcome(gateway, secret) == "admitted"
    assert await outcome(fleet.gateway("--auth-token", TOKEN), secret) == 403
    key = await new_key(fleet, "first")
    assert [await outcome(gateway, offer) for offer in (secret, None, key)] == [
        403,
        403,
        "admitted",
    ]
    fleet.redis.client.delete(fleet.key("api_keys"))  # As when Redis restarts empty.
    assert [await outcome(gateway, offer) for offer in (None, key)] == [403, 403]


async def test_a_keys_concurrency_is_exact_across_gateways(module_fleet, gateways):
    key = await new_key(module_fleet, "busy", max_sessions=5)
    async with contextlib.AsyncExitStack() as stack:
        results = await asyncio.gather(*(outcome(gateways[n % 2], key, stack) for n in range(40)))
        assert Counter(results) == {"admitted": 5, "too_many_sessions": 35}
        assert await outcome(gateways[0], await new_key(module_fleet, "busy")) == "admitted"

    async def has_room():
        return await outcome(gateways[1], key) == "admitted"

    await eventually(has_room)


async def test_a_keys_connect_rate_is_exact_across_gateways(module_fleet, gateways):
    key = await new_key(module_fleet, "eager", connects_per_minute=7)
    results = await asyncio.gather(*(outcome(gateways[n % 2], key) for n in range(30)))
    assert Counter(results) == {"admitted": 7, "rate_limited": 23}
    client = module_fleet.redis.client
    (window,) = module_fleet.keys(f"key:{credentials.key_id_in(key)}:connects")
    client.zincrby(window, -60_000, client.zrange(window, 0, 0)[0])  # One is a minute old.
    assert [await outcome(gateways[0], key) for _ in range(2)] == ["admitted", "rate_limited"]


async def test_a_key_reaches_only_its_models_by_any_name(module_fleet, gateways):
    key = await new_key(module_fleet, "narrow", models=("echo", "mute"))
    for model in ("mirror", "lockstep", "preview", "vision"):
        assert await outcome(gateways[0], key, model=model) == "model_not_allowed"
    assert await outcome(gateways[0], key, model="typo") == "model_not_found"
    for model in ("mute", "voice", "transcribe", "gpt-realtime"):
        async with plain_call(gateways[0], bearing(key), model=model) as wire:
            assert wire.greeting["type"] == "session.created"


async def test_tenants_neither_collide_nor_resume_each_other(module_fleet, gateways):
    ours, our_other, theirs = [await new_key(module_fleet, name) for name in ("a", "a", "b")]
    async with call(gateways[0], ECHO, bearing(ours), model="echo", session_id="x", resume=1) as w:
        again = {"resume_token": (await w.receive())["resume_token"], "last_seq": 1}
        await w.until("session.created")
        assert await outcome(gateways[1], our_other, session_id="x") == "duplicate_session"
        for stranger in (theirs, TOKEN):
            assert await outcome(gateways[1], stranger, session_id="x") == "admitted"
            assert await outcome(gateways[1], stranger, **again) == "invalid_resume_token"
        assert await outcome(gateways[1], our_other, **again) == "admitted"


async def test_usage_adds_up_over_a_tenants_keys_and_routes(module_fleet, gateways):
    first, second = [await new_key(module_fleet, "metered") for _ in range(2)]
    began_at = time.monotonic()
    async with call(gateways[0], "/v1/audio/duplex", bearing(first)) as wire:
        await wire.socket.send(sweep(25).tobytes())
        await wire.finish()
    async with plain_call(gateways[1], bearing(second), model="voice") as wire:
        await wire.send("session.update", session={"input_audio_format": "g711_ulaw"})
        for _ in range(400):  # Each is two and a half milliseconds.
            await wire.send("input_audio_buffer.append", audio=b64(bytes(20)))
        await wire.send("response.create")
        await wire.until("response.done")
    usage = module_fleet.key("usage", "metered")
    await eventually(lambda: module_fleet.redis.client.hget(usage, "output_tokens"))
    rows = json.loads(module_fleet.command("usage", "--json").stdout)
    (row,) = [row for row in rows if row.pop("tenant") == "metered"]
    assert 0 < row.pop("session_seconds") < time.monotonic() - began_at
    assert row == {
        "sessions": 2,
        "input_audio_seconds": 3.0,
        "output_audio_seconds": 2.5,
        "input_tokens": 7,
        "output_tokens": 3,
    }


async def test_a_kick_frees_a_slot_that_is_held_for_a_resume(module_fleet, gateways):
    key = await new_key(module_fleet, "gone")
    async with call(gateways[0], ECHO, bearing(key), model="echo", session_id="h", resume=1) as w:
        await w.until("session.created")
        w.abort()
    client = module_fleet.redis.client
    session = module_fleet.key("session", client.get(module_fleet.key("name", "gone/h")).decode())
    await eventually(lambda: int(client.hget(session, "gateway_until")) < time.time() * 1000)
    module_fleet.command("keys", "revoke", key, "--kick")
    assert client.hget(session, "hold_ms") == b"0"
    await eventually(lambda: client.hget(session, "worker_until") == b"0")


# Client secrets.


@pytest.mark.parametrize("flavour", ["ga", "beta"])
async def test_the_sdk_mints_a_secret_that_carries_its_settings(module_fleet, gateways, flavour):
    client, now = sdk(gateways[0], await new_key(module_fleet, "web")), time.time()
    expiry = {"anchor": "created_at", "seconds": 120}
    if flavour == "ga":
        session = {"type": "realtime", "model": "gpt-realtime", "instructions": "Be brief."}
        secret = client.realtime.client_secrets.create(session=session, expires_after=expiry)
        type(secret).model_validate(secret.to_dict())
        described = secret.session
    else:
        described = client.beta.realtime.sessions.create(
            instructions="Be brief.", client_secret={"expires_after": expiry}
        )
        secret = described.client_secret
    assert described.instructions == "Be brief."
    assert now + 119 <= secret.expires_at <= time.time() + 120
    stored = secrets_in(module_fleet)
    assert (b"Be brief." in stored, secret.value[3:].encode() in stored) == (True, False)
    for gateway in gateways:
        async with sdk_call(gateway, flavour, key=secret.value) as caller:
            assert caller.greeting.session.instructions == "Be brief."
    with pytest.raises(openai.AuthenticationError):
        sdk(gateways[0], secret.value).realtime.client_secrets.create()


async def test_a_secret_for_transcription_opens_one(gateways):
    secret = sdk(gateways[0], TOKEN).beta.realtime.transcription_sessions.create().client_secret
    async with plain_call(gateways[0], bearing(secret.value)) as wire:
        assert wire.greeting["session"]["type"] == "transcription"


async def test_a_secret_is_good_on_every_route_as_a_browser_sends_it(module_fleet, gateways):
    key = await new_key(module_fleet, "web", max_sessions=6)
    secret = sdk(gateways[0], key).realtime.client_secrets.create().value
    browser = {
        "subprotocols": ["realtime", f"openai-insecure-api-key.{secret}"],
        "origin": "https://app.example.com",
    }
    routes = [
        (ECHO, {"model": "echo"}, None, "session.created"),
        ("/v1/realtime", {"model": "voice"}, None, "session.created"),
        ("/v1/realtime", {"model": "lockstep", "duplex": 1}, None, "session.created"),
        ("/api/chat", {}, None, "binary"),
        ("/v1/audio/duplex", {}, {"type": "open"}, "ready"),
        (ROUTE, {}, {"type": "session.start", **SMALL, "fps": 4}, "video.start"),
    ]
    async with contextlib.AsyncExitStack() as stack:
        for route, query, opening, greeting in routes:
            wire = await stack.enter_async_context(call(gateways[1], route, browser, **query))
            assert wire.socket.subprotocol == "realtime"  # A browser hangs up without it.
            if opening:
                await wire.socket.send(json.dumps(opening))
            assert (await wire.receive())["type"] == greeting
        assert await outcome(gateways[0], secret) == "too_many_sessions"
    module_fleet.command("keys", "revoke", key)
    assert await outcome(gateways[0], secret) == 403


async def test_vllm_omnis_client_brings_its_key_also_when_it_resumes(module_fleet, gateways):
    duplex, personaplex_config = client_of("0.32")
    client = duplex.DuplexClient(
        f"{gateways[0].url}/v1/duplex",
        model="mirror",
        config=personaplex_config(max_output_tokens=1),
        extra_headers={"Authorization": f"Bearer {await new_key(module_fleet, 'omni')}"},
    )
    async with asyncio.timeout(PATIENCE_S), client:
        client.url = gateways[1].url  # The two routes resume each other's calls.
        client._ws.transport.abort()
        await client.wait_for("session.resumed", timeout_s=PATIENCE_S)
        await client.stream_pcm(sweep(5).tobytes(), chunk_ms=80, realtime=False)
        await client.close()
        (response,) = [response async for response in client.responses()]
        assert len([chunk async for chunk in response.audio()]) == 5


async def test_an_expired_secret_only_resumes_its_own_session(module_fleet, gateways):
    mint = sdk(gateways[0], await new_key(module_fleet, "web")).realtime.client_secrets.create
    secret, other = mint().value, mint().value
    async with call(gateways[0], ECHO, bearing(secret), model="echo", resume=1) as wire:
        again = {"resume_token": (await wire.receive())["resume_token"], "last_seq": 2}
        await wire.until("session.created")
        client, stored = module_fleet.redis.client, module_fleet.keys("secret:*")
        assert all(0 < client.ttl(key) <= 600 for key in stored)
        client.delete(*stored)
        wire.abort()
    assert await outcome(gateways[1], secret) == 403
    assert await outcome(gateways[1], other, **again) == 403
    async with call(gateways[1], ECHO, bearing(secret), **again) as wire:
        await wire.say("still here")
        assert spoken(await wire.finish()) == "still here"


def post(gateway, body, route="client_secrets", key=TOKEN):
    url = f"{gateway.url.replace('ws', 'http')}/v1/realtime/{route}"
    headers = {"Authorization": f"Bearer {key}"}
    return httpx.post(url, content=body, headers=headers, **PLAIN_HTTP)


@pytest.mark.parametrize(
    ("body", "status", "param"),
    [
        (b'{"expires_after": {"seconds": 9}}', 400, "expires_after.seconds"),
        (b'{"expires_after": {"anchor": "now"}}', 400, "expires_after.anchor"),
        (b'{"session": {"instructions": 5}}', 400, "session.instructions"),
        (b'{"session": []}', 400, "session"),
        (b"[]", 400, None),
        (b"\xff{", 400, None),
        (b" " * 200_000, 413, None),
    ],
    ids=range(7),
)
def test_a_bad_request_names_its_field(gateways, body, status, param):
    reply = post(gateways[0], body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (status, param)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_from_a_windows_file_works(gateways, encoding):
    body = '{"session":\r\n{"instructions": "Sé breve."}}\r\n'.encode(encoding)
    assert post(gateways[0], body).json()["session"]["instructions"] == "Sé breve."


FIELDS = "session expires_after seconds anchor client_secret model type audio input tools voice"
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(FIELDS.split()), inner),
    max_leaves=6,
)


@settings(max_examples=60)
@given(
    body=st.dictionaries(st.sampled_from(FIELDS.split()[:7]), JSON),
    route=st.sampled_from(["client_secrets", "sessions"]),
)
def test_any_body_is_minted_or_refused(gateways, body, route):
    assert post(gateways[0], json.dumps(body), route).status_code in (200, 400)


def test_a_keys_secrets_are_bounded(module_fleet, gateways):
    key = asyncio.run(new_key(module_fleet, "minter"))
    issued = dict.fromkeys(range(credentials.MAX_SECRETS_PER_KEY - 1), time.time() * 2000)
    where = module_fleet.key("key_secrets", credentials.key_id_in(key))
    module_fleet.redis.client.zadd(where, issued)
    assert [post(gateways[0], b"", key=key).status_code for _ in range(2)] == [200, 429]
    module_fleet.redis.client.zremrangebyrank(where, 0, 9000)
    large = json.dumps({"session": {"padding": " " * 100_000}})
    assert [post(gateways[0], body, key=key).status_code for body in (large, b"")] == [429, 200]
