"""The manual's examples, run from their pages on a fleet of stand-in models."""

import json
import re
import shlex
import shutil
import sys
import types
from datetime import datetime

import numpy as np
import pytest
import yaml

from duplexfleet.media.audio_files import decode_file
from duplexfleet.recording.wire_names import PROTOCOLS
from duplexfleet.timing.turn import STAGES
from duplexfleet_bench.vision_quality.labels import read_cameras
from duplexfleet_ops.cli.video_script import read_script
from tests.e2e.clients.calls import AGENTS, AGENTS_JS, LIVEKIT, PIPECAT
from tests.e2e.docs.pages import BLOCKS, block
from tests.e2e.docs.quiz import ANSWER, QUESTION, QUIZ
from tests.e2e.docs.test_commands import INVOCATION
from tests.support.audio_files import encoded
from tests.support.duplex import call
from tests.support.footage import clip, plain
from tests.support.in_process import run_in_process
from tests.support.jobs import Jobs
from tests.support.processes import ROOT, run
from tests.support.tenants import bearing
from tests.support.video import viewing
from tests.support.waiting import until
from tests.support.wire import b64, dial, spoken

# Blocks are named by their page and by words that no other block there has.
RUN_HERE = []
RUN_ELSEWHERE = {
    ("audio-routes", "import openai"): "integration/routes/test_audio.py::test_the_manuals_example",
    ("voice", "realtime.connect"): "models/voice/test_cascade.py::test_the_sdk_example_runs",
    ("lockstep-protocols", "import"): "integration/routes/test_routes_clients.py::test_the_manuals",
    ("live", "from livekit"): "e2e/clients/test_live.py::test_a_stock_client",
    ("live", "from pipecat"): "e2e/clients/test_live.py::test_a_stock_client",
    ("live", "import openai"): "integration/routes/test_routes_live.py::test_the_manuals_example",
    ("playground", "new Session"): "e2e/playground/test_page.py::test_the_manuals_example_runs",
    ("webrtc", "agents-realtime"): "e2e/clients/test_browser.py::test_the_browser_sdk_holds_a_call",
    ("operations", "redis-cli"): "e2e/operations/test_inspection.py::test_the_manuals_recipes_run",
    ("operations", "ACL SETUSER"): "e2e/operations/test_inspection.py::test_doctor_works_without",
    ("redis", "ACL SETUSER"): "e2e/fleet/test_redis_access.py::test_the_documented_acl_is_enough",
} | {
    ("moving-from-openai", client.snippet_words): "e2e/clients/test_calls.py::test_a_stock_client"
    for client in (LIVEKIT, PIPECAT, AGENTS, AGENTS_JS)
}
NOT_RUN = {
    ("README", "make test"): "It installs the project, and runs these very tests",
    ("README", "pip install"): "tests/e2e/commands/test_install.py installs in both ways",
    ("architecture", "⇄"): "It is a diagram",
    ("tracing", "█"): "It is a diagram",
    ("benchmarks", "engine.bench"): "It is a benchmark; tests/models/lockstep runs it briefly",
    ("benchmarks", "gpu_bench"): "It is a benchmark; tests/models/test_gpu_bench.py runs it",
    ("benchmarks", "--target peer"): "It needs llama.cpp's server, which takes minutes to compile",
    ("deploy", "docker build --target gateway"): "It needs Docker",
    ("deploy", "TORCH_INDEX"): "It needs Docker, and a GPU build of torch",
    ("deploy", "docker compose up --build"): "It needs Docker",
    ("deploy", "COMPOSE_FILE"): "It needs Docker",
    ("deploy", "kubectl apply -k"): "It needs a cluster",
}
GATEWAY = "127.0.0.1:8090"


def runs(*names):
    """Gives a test the block as `example`, or a list of them if it names several."""
    RUN_HERE.extend(names)
    return pytest.mark.parametrize("example", [names], ids=[names[0][0]], indirect=True)


@pytest.fixture
def example(request):
    first, *others = blocks = [block(*name) for name in request.param]
    return blocks if others else first


def test_every_block_is_run_or_parsed_or_has_a_reason():
    named = [block(*name) for name in (*RUN_HERE, *RUN_ELSEWHERE, *NOT_RUN)]
    parsed = [b for b in BLOCKS if b.commands and all(map(INVOCATION.fullmatch, b.commands))]
    diagrams = [b for b in BLOCKS if b.language == "mermaid"]
    assert [str(b) for b in BLOCKS if b not in named + parsed + diagrams] == []
    for file, name in (test.split("::") for test in RUN_ELSEWHERE.values()):
        assert f"def {name}" in (ROOT / "tests" / file).read_text()


class Reader:
    """Someone at a shell, in a folder with the files that the examples name."""

    def __init__(self, fleet, gateway, folder):
        self.gateway, self.folder = gateway, folder
        self.environment = {
            "DUPLEXFLEET_URL": gateway.url,
            "DUPLEXFLEET_REDIS_URL": fleet.redis_url,
            "DUPLEXFLEET_REDIS_PREFIX": fleet.prefix,
            "no_proxy": "*",
        }
        tone = 0.4 * np.sin(np.arange(16_000, dtype=np.float32) / 8)
        (folder / "question.wav").write_bytes(encoded(tone, 16_000, "wav-16-bit"))
        (folder / "meeting.m4a").write_bytes(encoded(tone, 16_000, "m4a"))
        for name in ("clip.mp4", "door.mp4"):
            clip([plain("white")], path=folder / name)

    def command(self, line):
        _, *args = shlex.split(self._redirected(line), comments=True)
        result = run_in_process(*args, cwd=self.folder, **self.environment)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def shell(self, script):
        return self._run("bash", "-e", "-o", "pipefail", "-c", self._redirected(script))

    def python(self, script):
        return self._run(sys.executable, "-c", self._redirected(script))

    def _redirected(self, text):
        """Points an example at the test's own gateway. It may name no other address."""
        assert set(re.findall(r"://([^/\s\"']+)", text)) <= {GATEWAY}
        return text.replace(GATEWAY, self.gateway.url.removeprefix("ws://"))

    def _run(self, program, *args):
        result = run(*args, command=program, cwd=self.folder, **self.environment)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout


@pytest.fixture(scope="module")
def live(module_in_process_fleet):
    fleet = module_in_process_fleet
    workers = [
        fleet.worker(*QUIZ, wait=False),
        fleet.worker("lockstep", "--adapter", "tests.support.duplex_mirror:Mirror", wait=False),
        fleet.worker("vision", "--adapter", "examples.darkness_alarm:hooks", wait=False),
        fleet.worker("video", "--model", "preview", wait=False),
    ]
    gateway = fleet.gateway("--record")
    for worker in workers:
        worker.wait_for_line("serving ")
    return types.SimpleNamespace(fleet=fleet, gateway=gateway)


@pytest.fixture
def reader(live, tmp_path):
    return Reader(live.fleet, live.gateway, tmp_path)


def seconds_in(file):
    return len(decode_file(file.read_bytes(), 24_000)) / 24_000


@runs(("README", "duplexfleet talk"))
def test_talk_and_watch(example, reader):
    (talk, shown), (watch, _), (sessions, _) = example.transcript
    assert reader.command(talk).splitlines() == shown
    assert seconds_in(reader.folder / "answer.wav") > 0
    assert reader.command(watch) == "Brightness is 100%.\n"
    assert "closed" in reader.command(sessions)


@runs(("python", "duplexfleet.client"))
def test_the_python_client(example, reader):
    assert reader.python(example.text) == "Brightness is 100%.\n"


@runs(("lockstep", "duplexfleet talk"))
def test_talk_in_lockstep(example, reader):
    assert reader.command(example.commands[-1]).startswith("Assistant: ")
    assert seconds_in(reader.folder / "answer.wav") > 1


@runs(("lockstep", "LockstepDriver"))
def test_lockstep_without_a_server(example):
    assert run("-c", example.text, command=sys.executable).stdout == "24960\n"


@runs(("vision-protocol", "input.append"))
async def test_the_vision_events(example, live):
    video = b64(clip([plain("white")]))
    async with dial(live.gateway) as wire:
        for line in example.text.splitlines():
            await wire.socket.send(re.sub(r"\w+\.\.\.", video, line))
        assert spoken(await wire.finish()) == "Brightness is 100%."


@runs(("vision-protocol", '"offset_ms"'))
async def test_a_responses_frames(example, live):
    shown = json.loads(example.text)
    async with dial(live.gateway) as wire:
        await wire.append("video", b64(clip([plain("white")])))
        await wire.say("How bright is it?")
        real = (await wire.until(shown["type"]))[-1]
    assert shown.keys() - {"segment_id"} <= real.keys()
    assert shown["frames"][0].keys() == real["frames"][0].keys()


@runs(("benchmarks", "start_s,end_s"))
def test_a_list_of_events(example, tmp_path):
    (file := tmp_path / "door.csv").write_text(example.text)
    (camera,) = read_cameras(file, 60, (640, 480))
    assert sorted(presence.what for presence in camera.presences) == ["bottle", "person", "person"]


@runs(("voice", '"warnings"'))
async def test_a_warning_about_a_voice_setting(example, live):
    shown = json.loads(example.text)
    async with call(live.gateway, "/v1/realtime", model="voice") as wire:
        await wire.send("session.update", session={"type": "realtime", "tracing": "auto"})
        real = (await wire.until(shown["type"]))[-1]
    assert shown.keys() <= real.keys()
    assert shown["warnings"] == [warning | {"message": "…"} for warning in real["warnings"]]


@runs(("video", '"at"'))
async def test_a_video_script(example, live, tmp_path):
    (tmp_path / "script").write_text(example.text)
    steps = read_script(tmp_path / "script")
    assert len(steps) == len(example.text.splitlines())
    async with viewing(live.gateway) as viewer:
        for step in steps:
            await viewer.wire.send("session.interaction", interaction=step.interaction)
            assert (await viewer.answer())["type"] == "session.interaction.queued"


@runs(("video", "session.playback"))
async def test_pacing_by_reported_playback(example, live):
    start, playback = map(json.loads, example.text.splitlines())
    async with viewing(
        live.gateway, fps=None, streaming_pacing=start["streaming_pacing"]
    ) as viewer:
        await viewer.chunk(1)
        await viewer.wire.socket.send(json.dumps(playback))
        assert (await viewer.chunk(2))["pacing"]["lead_seconds"] == pytest.approx(1.45)


@runs(("jobs", "curl"))
async def test_the_jobs(example, live, reader):
    assert all(map(shutil.which, ("curl", "jq"))), "run `make deploy-tools`"
    live.fleet.runner()
    async with dial(live.gateway, session_id="call-42") as wire:
        await wire.finish()
    assert QUESTION in reader.shell(example.text).replace(json.dumps(QUESTION), "")
    assert [file.read_text().strip() for file in reader.folder.glob("*.txt")] == [QUESTION]
    with Jobs(live.gateway) as jobs:
        done = [jobs.until(job_id, status="completed")["type"] for job_id in jobs.listed()]
    assert sorted(done) == ["answer", "describe", "export", "render", "transcribe"]


def columns(heading):
    return set(re.split(r"  +", heading.strip()))


@runs(("troubleshooting", "duplexfleet tail"), ("troubleshooting", "duplexfleet replay"))
async def test_looking_into_a_bad_call(example, live, reader):
    async with call(live.gateway, "/v1/realtime", model="voice") as wire:
        name = (await wire.receive())["session"]["id"]
        await wire.send("input_audio_buffer.append", audio=b64(bytes(4800)))
        await wire.send("input_audio_buffer.commit")
        await wire.send("response.create")
        await wire.until("response.done")
        session = live.fleet.redis.client.get(*live.fleet.keys(f"name:{name}")).decode()
    until(lambda: name not in live.fleet.sessions())
    for command, shown in example[0].transcript + example[1].transcript:
        printed = reader.command(command.replace("271c", session[:8])).splitlines()
        if "--turns" in command:
            heading = re.compile(r"[\d:]+  response \d: first output after \d+ ms")
            assert heading.fullmatch(shown[0])
            assert any(map(heading.fullmatch, printed)), printed
            assert {"_".join(re.match(r"\D+", line)[0].split()) for line in shown[1:]} <= set(
                STAGES
            )
        elif shown:
            assert any(columns(shown[0]) <= columns(line) for line in printed), printed
        if command.endswith("tail 271c"):
            names = re.findall(r" (?:in|out) .*? ms +([a-z_.]+) ", "\n".join(shown))
            assert {"response.output_audio.delta"} < set(names) < set(PROTOCOLS["openai"].values())
            assert ANSWER in "".join(printed)
    assert printed[-1] == shown[-1] == "The runs agree."


@runs(("tenants", "keys create"), ("tenants", "client_secrets"), ("monitoring", '"level"'))
async def test_a_key_its_secret_and_the_log_of_their_session(example, in_process_fleet, tmp_path):
    fleet = in_process_fleet
    keys, minting, log_line = example
    (create, (shown_key,)), (list_keys, _), (revoke, _) = keys.transcript
    worker = fleet.worker(*QUIZ, wait=False)
    gateway = fleet.gateway("--log-format", "json", "--idle-timeout", 0.5)
    reader = Reader(fleet, gateway, tmp_path)

    reader.environment["KEY"] = key = reader.command(create).strip()
    key_id, shown_id = (re.match(r"dfk_([0-9a-f]{12})_", text)[1] for text in (key, shown_key))
    assert key_id in reader.command(list_keys)

    secret = {"Authorization": f"Bearer {reader.python(minting.text).strip()}"}
    worker.wait_for_line("serving ")
    async with call(gateway, "/v1/realtime", {"additional_headers": secret}, model="voice") as wire:
        assert (await wire.rest())[0]["session"]["instructions"] == "Be brief."

    shown, real = json.loads(log_line.text), json.loads(gateway.wait_for_line(r".*ended.*\n")[0])
    times = [datetime.fromisoformat(line.pop("time")) for line in (shown, real)]
    assert times[0].tzinfo == times[1].tzinfo
    assert json.loads(json.dumps(real).replace(real["session"], shown["session"])) == shown

    reader.command(revoke.replace(shown_id, key_id))
    with Jobs(gateway, key) as client:
        assert client.get("caller").json()["role"] == "none"


@runs(("admin", "fleet.workers()"), ("admin", "fleet.events("), ("admin", "fleet.create_key("))
async def test_the_operators_scripts(example, in_process_fleet, tmp_path):
    fleet = in_process_fleet
    listing, following, changing = (script.text for script in example)
    fleet.worker(*QUIZ)
    reader = Reader(fleet, gateway := fleet.gateway("--auth-token", "root"), tmp_path)
    reader.environment["TOKEN"] = "root"
    key, remark = reader.python(changing).splitlines()
    assert remark == "The demo is over already."
    async with call(gateway, "/v1/realtime", bearing(key), model="voice") as wire:
        name = (await wire.receive())["session"]["id"]
        await wire.send("input_audio_buffer.append", audio=b64(bytes(4800)))
        await wire.send("input_audio_buffer.commit")
        await wire.send("response.create")
        await wire.until("response.done")
        assert re.fullmatch(rf".* 1 of \d+ slots\n{name} open \d+ s\n", reader.python(listing))
    assert re.search(r"Response \d began after", reader.python(following.replace("call-7", name)))


@runs(("deploy", "honcho start"))
def test_honcho_is_given_processes_of_the_procfile(example):
    processes = re.findall(r"^\w+(?=:)", (ROOT / "Procfile").read_text(), re.MULTILINE)
    for command in example.commands:
        assert set(re.search(r"honcho start([^#]*)", command)[1].split()) <= set(processes)


@runs(("deploy", "PrometheusRule"))
def test_the_alerts_are_wrapped_for_the_operator(example):
    script = "kubectl() { cat; }\n" + example.text
    resource = yaml.safe_load(run("-ec", script, command="bash").stdout)
    assert resource["kind"] == "PrometheusRule"
    assert resource["metadata"]["labels"] == {"release": "kube-prometheus-stack"}
    assert resource["spec"] == yaml.safe_load((ROOT / "monitoring" / "alerts.yaml").read_text())
