"""What the commands say when they cannot run, and how settings reach them."""

import socket
import subprocess
import sys

import pytest

from duplexfleet_gateway.settings import GatewaySettings
from tests.support.processes import free_port, run


def complaint(*args, **environment):
    result = run(*args, **environment)
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.parametrize("command", ["gateway", "up echo"])
def test_a_port_in_use(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = complaint(*command.split(), "--port", port)
    assert f"port {port} is in use" in line
    assert "--port" in line


@pytest.mark.parametrize("command", ["gateway --port 0", "worker vision", "up echo --port 0"])
def test_an_unreachable_redis(command):
    port = free_port()
    line = complaint(*command.split(), "--redis-url", f"redis://:hunter2@127.0.0.1:{port}")
    assert f"cannot reach Redis at redis://127.0.0.1:{port}" in line
    assert "hunter2" not in line


def test_no_redis_server_to_start(tmp_path):
    line = complaint("up", "echo", "--port", 0, PATH=str(tmp_path), XDG_CACHE_HOME=str(tmp_path))
    assert "install redis" in line


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("gateway --port 70000", "--port is not valid"),
        ("gateway --idle-timeout nan", "--idle-timeout is not valid"),
        ("gateway --allow-origin example.com", "an origin has a scheme"),
        ("up --max-sessions 0", "--max-sessions is not valid"),
        ("up --window-size 0", "--window-size is not valid"),
        ("up echo --num-frames 2", "--num-frames is not a flag of echo"),
        ("worker visoin", "choose from echo, lockstep"),
        ("worker vision --device gpu", "--device is not valid"),
        ("worker vision --adapter nowhere:hooks", "No module named 'nowhere'"),
        ("worker vision --adapter hooks.py", "MODULE:ATTRIBUTE"),
        ("worker vision --video-backend codec", "cv-preinfer"),
    ],
)
def test_a_bad_setting_is_named(command, expected):
    assert expected in complaint(*command.split())


def test_a_bad_variable_is_named_and_an_empty_token_does_not_open_the_door():
    assert "DUPLEXFLEET_PORT is not valid" in complaint("gateway", DUPLEXFLEET_PORT="tcp://x")
    assert "DUPLEXFLEET_AUTH_TOKEN is not valid" in complaint("gateway", DUPLEXFLEET_AUTH_TOKEN="")


def test_a_flag_wins_over_the_environment_and_settings_survive_the_trip_to_a_child(monkeypatch):
    monkeypatch.setenv("DUPLEXFLEET_IDLE_TIMEOUT", "7")
    monkeypatch.setenv("DUPLEXFLEET_PORT", "1")
    settings = GatewaySettings.load({"port": "2", "auth_token": "secret"})
    assert (settings.idle_timeout_s, settings.port) == (7, 2)
    assert "secret" not in repr(settings)
    for name, value in settings.as_environment().items():
        monkeypatch.setenv(name, value)
    assert GatewaySettings.load({}) == settings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "expected"),
    [("--device cuda:99", "--device cuda:99 is not here"), ("--model {}", "cannot get")],
)
def test_a_model_that_cannot_load(redis, tmp_path, flags, expected):
    flags = flags.format(tmp_path).split()
    assert expected in complaint("worker", "vision", *flags, "--redis-url", redis.url)


@pytest.mark.parametrize("command", ["", "up", "gateway", "worker", "watch", "talk", "bench long"])
def test_help_loads_no_model_code(command):
    arguments = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "duplexfleet_ops",
        *command.split(),
        "-h",
    ]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.stdout.startswith("usage: duplexfleet")
    assert "torch" not in imported
    assert ("pydantic" in imported) == bool(command)
    assert command != "worker" or not imported & {"av", "numpy", "PIL"}
