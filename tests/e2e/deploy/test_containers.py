"""Each container's own command, environment and probes, as local processes."""

import argparse
import asyncio
import dataclasses
import functools
import json
import re
import signal
import types

import pytest

from duplexfleet.client import connect
from duplexfleet.errors import FleetError
from duplexfleet.process.settings import PlaneSettings, variable_name
from duplexfleet_bench.webrtc.client import webrtc_call
from duplexfleet_gateway.settings import GatewaySettings
from duplexfleet_ops.cli import flags
from duplexfleet_ops.launch import kinds
from duplexfleet_workers.jobs.settings import RunnerSettings
from duplexfleet_workers.runtime.settings import WorkerSettings
from tests.e2e.deploy.containers import (
    DEPLOYMENTS,
    DOTENV,
    HOST_ADDRESS,
    TOKEN,
    WEBRTC_DOTENV,
    compose_config,
    containers,
    image,
)
from tests.e2e.deploy.local import LocalContainer, running, without_weights
from tests.support.echoing_voice import ECHOING
from tests.support.processes import free_port
from tests.support.waiting import PATIENCE_S, eventually, until
from tests.support.wire import dial, spoken

KINDS = {"lockstep", "video", "vision", "voice"}
AFTER_DRAIN_S = 10  # A process takes up to a lease to end its last calls.


def url_of(fleet):
    return f"ws://127.0.0.1:{fleet['gateway'].port}"


async def echoes(session, text):
    await session.send_text(text)
    await session.finish()
    return await session.reply() == text


def rendered_by_a_job(gateway):
    ask = functools.partial(gateway.request, headers={"Authorization": f"Bearer {TOKEN}"})
    job = ask("POST", "/v1/jobs", json={"type": "render", "prompt": "a lake", "seconds": 0.5})
    until(lambda: ask("GET", job.headers["Location"]).json()["finished_at"])
    return ask("GET", job.headers["Location"] + "/result").content


@pytest.mark.parametrize("deployment", DEPLOYMENTS)
async def test_it_starts_serves_and_stops(deployment, tmp_path):
    described = {name: without_weights(each) for name, each in containers(deployment).items()}
    assert described.keys() == {"redis", "gateway", "jobs", *KINDS}
    with running(described, tmp_path) as fleet:
        for kind in KINDS:
            if "DUPLEXFLEET_ADAPTER" in described[kind].environment:
                async with connect(url_of(fleet), model=kind, token=TOKEN) as session:
                    assert await echoes(session, "hello")
            else:
                assert rendered_by_a_job(fleet["gateway"])[4:8] == b"ftyp"
        with pytest.raises(FleetError) as refusal:
            async with connect(url_of(fleet), model="voice"):
                pass
        assert refusal.value.code == "unauthorized"

        for name in sorted(fleet, key="redis".__eq__):
            fleet[name].process.signal(signal.SIGTERM)
            assert fleet[name].process.wait() == 0, fleet[name].process.log


@pytest.mark.parametrize("deployment", DEPLOYMENTS)
def test_every_variable_is_a_setting_and_every_grace_period_outlasts_the_drain(
    deployment, monkeypatch
):
    for name, container in containers(deployment).items():
        if name == "redis":
            continue
        with monkeypatch.context() as patch:
            for variable, value in container.environment.items():
                patch.setenv(variable, value)
            settings = settings_of(container.command)
            drain_s = PlaneSettings.load({}).drain_timeout_s
        read = {variable_name(field) for each in settings for field in type(each).model_fields}
        given = {variable for variable in container.environment if "DUPLEXFLEET" in variable}
        assert given - image("gateway").environment.keys() <= read
        assert container.grace_s >= drain_s + AFTER_DRAIN_S


@pytest.mark.parametrize("deployment", DEPLOYMENTS)
def test_jobs_and_recordings_cannot_fill_redis(deployment, monkeypatch):
    described = containers(deployment)
    for variable, value in described["gateway"].environment.items():
        monkeypatch.setenv(variable, value)
    limits = GatewaySettings.load({})
    (config,) = described["redis"].files.values()
    memory_bytes = int(re.search(r"maxmemory (\d+)gb", config)[1]) * 2**30
    recordings_bytes = limits.max_recordings * limits.max_recording_bytes
    assert limits.max_job_bytes + recordings_bytes <= 0.75 * memory_bytes


@pytest.mark.parametrize("deployment", DEPLOYMENTS)
def test_gateways_require_credentials_and_drain_for_an_hour(deployment, monkeypatch):
    for variable, value in containers(deployment)["gateway"].environment.items():
        monkeypatch.setenv(variable, value)
    settings = GatewaySettings.load({})
    assert (settings.require_auth, settings.drain_timeout_s) == (True, 3600)


def settings_of(command):
    """The settings as the command reads them, with the kind's real model class."""
    match command:
        case ["duplexfleet", "gateway"]:
            return [GatewaySettings.load({})]
        case ["duplexfleet", "jobs"]:
            return [RunnerSettings.load({})]
        case ["duplexfleet", "worker", kind, *argv]:
            given = flags.parse(argparse.ArgumentParser(), argv, kinds.worker_flag_groups(argv))
            return [WorkerSettings.load(given), kinds.resolve(kind, given).settings]
    raise NotImplementedError(command)


@pytest.fixture
def small_fleet(tmp_path):
    described = containers("cpu")
    chosen = {name: without_weights(described[name]) for name in ("redis", "gateway", "voice")}
    with running(chosen, tmp_path) as fleet:
        yield fleet


def caller(fleet, token=TOKEN):
    """A caller that cannot resume."""
    options = {"additional_headers": {"Authorization": f"Bearer {token}"}}
    return dial(types.SimpleNamespace(url=url_of(fleet)), model="voice", options=options)


async def test_draining_pods_are_alive_but_not_ready_and_finish_their_calls(small_fleet):
    pods = small_fleet["gateway"], small_fleet["voice"]
    async with caller(small_fleet) as wire:
        for pod in pods:
            pod.process.signal(signal.SIGTERM)
        await eventually(lambda: not any(pod.passes("readiness") for pod in pods))
        assert all(pod.passes("liveness") for pod in pods)
        await wire.say("still served")
        assert spoken(await wire.finish()) == "still served"
    for pod in pods:
        assert pod.process.wait() == 0
        assert all(map(json.loads, pod.process.log.splitlines()))


@pytest.mark.parametrize("deployment", DEPLOYMENTS)
def test_only_with_webrtc_is_a_port_public_and_the_gateway_announces_it(deployment, monkeypatch):
    assert not any(each.public_ports for each in containers(deployment).values())
    gateway = containers(deployment, with_webrtc=True)["gateway"]
    for variable, value in gateway.environment.items():
        monkeypatch.setenv(variable, value)
    settings = GatewaySettings.load({})
    port = settings.webrtc_port
    assert gateway.public_ports == {(port, port, "udp"), (port, port, "tcp")}
    assert settings.webrtc_address == HOST_ADDRESS


async def test_a_draining_gateway_finishes_its_webrtc_call(tmp_path):
    described = containers("cpu", with_webrtc=True)
    stand_in = described["voice"].environment | {"DUPLEXFLEET_ADAPTER": ECHOING[-1]}
    chosen = {name: described[name] for name in ("redis", "gateway")}
    chosen["voice"] = dataclasses.replace(described["voice"], environment=stand_in)
    with running(chosen, tmp_path) as fleet:
        gateway = fleet["gateway"]
        async with asyncio.timeout(PATIENCE_S), webrtc_call(url_of(fleet), "voice", TOKEN) as call:
            await call.until("session.created")
            gateway.process.signal(signal.SIGTERM)
            await eventually(lambda: not gateway.passes("readiness"))
            content = [{"type": "input_text", "text": "still served"}]
            call.send(
                "response.create",
                response={"input": [{"type": "message", "role": "user", "content": content}]},
            )
            await call.until("output_audio_buffer.stopped")
            assert call.heard
        assert await asyncio.to_thread(gateway.process.wait) == 0


async def test_a_key_and_a_call_outlast_a_crash_of_redis(small_fleet):
    redis, gateway = small_fleet["redis"], small_fleet["gateway"]

    def redis_cli(*args, **environment):
        return redis.execute("redis-cli", "-e", "-p", "6379", *args, **environment)

    assert redis_cli("ping", REDISCLI_AUTH="wrong").returncode != 0
    assert redis_cli("config", "get", "save").stdout.split() == ["save", "60", "1"]
    key = json.loads(gateway.execute("duplexfleet", "keys", "create", "acme", "--json").stdout)
    findings = json.loads(gateway.execute("duplexfleet", "doctor", "--json").stdout)
    statuses = {finding["check"]: finding["status"] for finding in findings}
    assert statuses["eviction"] == statuses["memory"] == statuses["pub/sub buffers"] == "ok"
    assert statuses["persistence"] != "fail"
    async with caller(small_fleet, key["key"]) as wire:
        await wire.say("before, ")
        heard = await wire.until("response.delta")
        assert redis_cli("save").returncode == 0  # Redis does this by itself every minute.
        await wire.say("not in the snapshot, ")
        heard += await wire.until("response.delta")

        redis.process.signal(signal.SIGKILL)
        redis.process.wait()
        assert not redis.passes("readiness")
        assert (gateway.passes("readiness"), gateway.passes("liveness")) == (False, True)
        assert small_fleet["voice"].passes("liveness")
        with redis.start():
            await wire.say("after")
            assert spoken(heard + await wire.finish()) == "before, not in the snapshot, after"
            until(lambda: gateway.passes("readiness"))
            async with caller(small_fleet, key["key"]):
                pass


def test_a_gateway_whose_token_is_empty_does_not_start(tmp_path):
    container = containers("cpu")["gateway"]
    environment = container.environment | {"DUPLEXFLEET_AUTH_TOKEN": ""}
    emptied = dataclasses.replace(container, environment=environment)
    with LocalContainer(emptied, tmp_path, 0, free_port()).start() as gateway:
        assert gateway.wait() == 1
    assert "DUPLEXFLEET_AUTH_TOKEN is not valid" in gateway.log


@pytest.mark.parametrize("variable", [*DOTENV, "DUPLEXFLEET_WEBRTC_ADDRESS"])
def test_compose_refuses_to_run_without_a_secret_or_an_address_for_webrtc(variable):
    result = compose_config(**WEBRTC_DOTENV | {variable: ""})
    assert result.returncode != 0
    assert ".env" in result.stderr
