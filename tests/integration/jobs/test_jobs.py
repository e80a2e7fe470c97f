"""Each type of job, and what a tenant may do with one, on a fleet without faults."""

import contextlib
import io
import itertools
import json
import re
import types
import zipfile

import httpx
import numpy as np
import pytest
from msgspec import structs
from PIL import Image
from websockets.sync.client import connect

from duplexfleet.events import Opened
from duplexfleet.media import audio
from duplexfleet.media.audio_files import decode_file, encode_wav
from duplexfleet.media.formats import PCM_16K
from duplexfleet.plane.jobs import SLICE_BYTES, JobStore
from duplexfleet.plane.session import GatewayLink, in_order
from duplexfleet.process.settings import PlaneSettings
from duplexfleet_workers.jobs import attempt
from tests.support.audio_files import encoded
from tests.support.footage import clip, plain, saved, sound_only
from tests.support.jobs import (
    COLOURS,
    RED,
    SAYS_RED,
    TOKEN,
    Jobs,
    new_key,
    refusal,
    with_plane,
)
from tests.support.processes import ROOT
from tests.support.video import decoded
from tests.support.waiting import until

SAMPLE = ROOT / "tests" / "samples" / "jobs-v1.json"
CONCURRENCY = 2


@pytest.fixture(scope="module")
def live(module_fleet):
    """A fleet with every kind of worker but voice, so that a transcription stays waiting."""
    fleet, folder = module_fleet, module_fleet.folder / "recordings"
    put_sample_into(fleet)
    workers = [
        fleet.worker(*COLOURS, "--slots", 1, wait=False),
        fleet.worker("lockstep", "--adapter", "tests.support.duplex_mirror:Mirror", wait=False),
        fleet.worker("video", "--model", "preview", wait=False),
    ]
    gateway = fleet.gateway("--auth-token", TOKEN, "--record")
    flags = "--job-concurrency", CONCURRENCY, "--job-tries", 2, "--max-result-bytes", 2_000_000
    flags += "--recordings-dir", folder, "--metrics-port", 0, "--log-format", "json"
    process = fleet.runner(*flags)
    for worker in workers:
        worker.wait_for_line("serving ")
    return types.SimpleNamespace(fleet=fleet, gateway=gateway, runner=process, folder=folder)


@pytest.fixture
def jobs(live):
    with Jobs(live.gateway) as client:
        yield client


@pytest.fixture
def tenant(live):
    with contextlib.ExitStack() as clients:

        def tenant(name, **limits):
            text, key = new_key(live.fleet, name, **limits)
            client = clients.enter_context(Jobs(live.gateway, text))
            client.key = key
            return client

        yield tenant


def put_sample_into(fleet):
    client = fleet.redis.client
    prefix = fleet.key("jobs").removesuffix("jobs")
    stored = json.loads(SAMPLE.read_text().replace("duplexfleet:v1:", prefix))
    for key, value in stored["strings"].items():
        client.set(key, value, ex=600)
    for key, members in stored["sorted_sets"].items():
        client.zadd(key, members)
    for key, fields in stored["hashes"].items():
        client.hset(key, mapping={name: text.encode("latin-1") for name, text in fields.items()})
    for key in [*stored["sorted_sets"], *stored["hashes"]]:
        client.expire(key, 600)


@contextlib.contextmanager
def calling(live, client, name):
    """A live call to the vision worker."""
    url = f"{live.gateway.url}/v1/mage-vl/duplex?session_id={name}"
    headers = {"Authorization": client.headers["Authorization"]}
    with connect(url, additional_headers=headers, proxy=None) as socket:
        assert json.loads(socket.recv())["type"] == "session.created"
        yield socket


def tone(seconds):
    return 0.5 * np.sin(np.arange(seconds * 16_000, dtype=np.float32) / 8)


def wav(samples):
    return encode_wav(audio.encode(samples, PCM_16K), 16_000)


def metric(text, series):
    return float(re.search(rf"^{re.escape(series)} (\S+)$", text, re.MULTILINE)[1])


def probe(live, path):
    address = live.runner.wait_for_line(r"metrics on (http://[\d.:]+)")[1]
    return httpx.get(address + path, trust_env=False, verify=False)


def test_version_1_jobs_are_read_and_run(jobs):
    ids = json.loads(SAMPLE.read_text())["jobs"]
    assert jobs.result(ids["completed"]) == {
        "content_type": "text/plain; charset=utf-8",
        "size_bytes": 7,
        "model": "whisper",
        "text": "Hello.",
        "segments": [{"start": 0.5, "end": 1.5, "text": "Hello."}],
    }
    assert jobs.file(ids["completed"]).text == "Hello.\n"
    assert jobs.failure(ids["failed"]) == {"code": "invalid_media", "message": "bad", "param": None}
    assert jobs.result(ids["queued"])["text"] == SAYS_RED


# The types.


@pytest.mark.parametrize(("kind", "suffix"), [("JPEG", "JPG"), ("HEIF", "HEIC"), ("AVIF", "avif")])
def test_a_photo_is_described_upright_and_shrunk(jobs, kind, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    file = saved(plain("blue", (5120, 128)), kind, exif=exif.tobytes())
    response = jobs.offer(file, f"IMG_1.{suffix}")
    job = response.json()
    assert (response.status_code, job["type"], job["status"]) == (202, "describe", "queued")
    assert response.headers["location"] == f"/v1/jobs/{job['id']}"
    assert jobs.file(job["id"]).text == "blue 32x1280\n"
    done = jobs.status(job["id"])
    assert (done["progress"], done["expires_at"] - done["finished_at"]) == (1, 3600)


def test_no_window_of_a_video_is_skipped(jobs):
    colours = ["red", "green", "blue", "green", "red"]
    frames = [plain(colour) for colour in colours for _ in range(4)]
    video = clip(frames, container="webm", codec="libvpx", live=True)
    segments = jobs.result(jobs.submit(video, "camera.webm", window_seconds=1))["segments"]
    assert [(s["start"], s["text"]) for s in segments] == [
        (second, f"{colour} 64x48") for second, colour in enumerate(colours)
    ]


def test_a_question_is_about_the_whole_video(jobs):
    video = clip([plain("red")] * 39 + [plain("blue")], fps=1)
    assert len(jobs.result(jobs.submit(video, "a.mp4"))["segments"]) == 4
    (segment,) = jobs.result(jobs.submit(video, "a.mp4", question="Last?"))["segments"]
    assert segment == {"start": 0, "end": 39, "text": "blue 64x48"}


@pytest.mark.parametrize("variant", ["wav-24-bit-stereo", "mp3-with-cover", "webm-piped"])
def test_a_lockstep_model_hears_every_sample(jobs, variant):
    file = encoded(tone(6), 16_000, variant)
    job_id = jobs.submit(file, type="answer", model="mirror", listen_seconds=1, instructions="Hi")
    response, said = jobs.file(job_id), decode_file(file, 24_000)
    answer = decode_file(response.content, 24_000)
    assert response.headers["content-type"] == "audio/wav"
    assert len(response.content) > 2 * SLICE_BYTES
    assert np.abs(answer[: len(said)] - said).max() < 1e-3
    assert 24_000 <= len(answer) - len(said) < 24_000 + 1920
    assert '"persona": "Hi", "is_live": false' in jobs.result(job_id)["text"]


def test_a_video_that_has_only_sound_is_transcribed_unless_more_was_asked(live, jobs):
    file = encoded(tone(1), 16_000, "webm-piped")
    job_id = jobs.submit(file, "memo.webm")
    live.runner.wait_for_line(f"job {job_id}: taken, to transcribe")
    job = jobs.delete(f"jobs/{job_id}").json()
    assert (job["type"], job["model"], job["status"]) == ("transcribe", "transcribe", "cancelled")
    assert "no video" in jobs.failure(jobs.submit(file, "memo.webm", question="Who?"))["message"]


def test_a_blank_file_input_is_no_file(jobs):
    body = (
        b'--b\r\nContent-Disposition: form-data; name="prompt"\r\n\r\na harbour\r\n'
        b'--b\r\nContent-Disposition: form-data; name="file"; filename=""\r\n\r\n\r\n--b--'
    )
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    job = jobs.post("jobs", content=body, headers=headers).json()
    assert job["type"] == "render"
    jobs.delete(f"jobs/{job['id']}")


def test_a_clip_is_rendered(jobs):
    asked = {"prompt": "a harbour", "seconds": 1, "fps": 12, "size": "64x64", "seed": 7, "steps": 2}
    job_id = jobs.submit(**asked)
    result = jobs.result(job_id)
    assert result["video"] == {"width": 64, "height": 64, "fps": 12, "frames": 12, "seed": 7}
    assert "has no effect on preview" in result["warnings"][0]
    assert len(decoded(jobs.file(job_id).content)) == 12


def test_a_running_job_shows_its_progress_and_stops_when_it_is_cancelled(live, jobs):
    job_id = jobs.submit(prompt="a harbour", seconds=60, size="64x64")
    until(lambda: 0 < jobs.status(job_id)["progress"] < 1)
    assert refusal(jobs.get(f"jobs/{job_id}/result")) == (409, "job_not_completed", None)
    for _ in range(2):
        assert jobs.post(f"jobs/{job_id}/cancel").json()["status"] == "cancelled"
    until(lambda: not live.fleet.sessions())
    assert live.fleet.keys(f"job:{job_id}*") == [live.fleet.key("job", job_id)]


def test_a_recording_is_exported_to_its_tenant_and_to_the_folder(live, jobs, tenant):
    ours, theirs = tenant("recorded"), tenant("other")
    with calling(live, ours, "call..1"):
        session = live.fleet.redis.client.get(*live.fleet.keys("name:recorded/*")).decode()
        assert "had not closed" in ours.result(ours.submit(session="call..1"))["warnings"][0]
    written = live.folder / f"{session}.zip"
    until(written.exists)
    assert written.stat().st_mode & 0o777 == 0o600
    files = [ours.file(ours.submit(session="call..1")), jobs.file(jobs.submit(session=session))]
    for data in [written.read_bytes(), *(file.content for file in files)]:
        assert json.loads(zipfile.ZipFile(io.BytesIO(data)).read("manifest.json"))["id"] == session
    for name in ("call..1", session):
        assert refusal(theirs.offer(session=name)) == (404, "recording_not_found", "session")

    # An operator's script may move files out of the folder. The runner must not write them again.
    written.unlink()
    with calling(live, ours, "call-2"):
        next_one = live.fleet.redis.client.get(*live.fleet.keys("name:recorded/call-2")).decode()
    until((live.folder / f"{next_one}.zip").exists)
    assert not written.exists()


# Failures.


@pytest.mark.parametrize(
    ("file", "fields", "code", "cause"),
    [
        (b"#EXTM3U\n/etc/passwd", {}, "invalid_media", "not audio in a known container"),
        (wav(tone(1))[:9000], {}, "invalid_media", "cut short"),
        (sound_only(), {"type": "describe"}, "invalid_media", "no video track"),
        (RED[:60], {"type": "render", "prompt": "a"}, "invalid_media", "cut short"),
        (wav(tone(1)), {"type": "answer", "model": "mirror", "voice": "?"}, "unknown_voice", "NAT"),
        (wav(tone(40)), {"type": "answer", "model": "mirror"}, "limit_exceeded", "2000000 bytes"),
    ],
    ids=range(6),
)
def test_a_bad_job_fails_once_and_names_the_cause(jobs, file, fields, code, cause):
    job_id = jobs.submit(file, **fields)
    job = jobs.until(job_id, status="failed")
    assert (job["error"]["code"], job["retries"], job["result"]) == (code, 0, None)
    assert cause in job["error"]["message"]
    assert cause in jobs.get(f"jobs/{job_id}/result").json()["error"]["message"]


def test_a_models_error_is_tried_a_bounded_number_of_times(live, jobs):
    live.fleet.expects_tracebacks = True
    job = jobs.until(jobs.submit(RED, question="fail"), status="failed")
    assert (job["error"]["code"], job["retries"]) == ("response_failed", 1)
    assert live.runner.log.count(f"job {job['id']}: taken") == 2


def test_a_request_that_can_never_run_is_refused_and_leaves_nothing(live, jobs):
    before = set(live.fleet.keys("job:*"))
    assert refusal(jobs.offer(RED, model="nothing")) == (404, "model_not_found", "model")
    assert refusal(jobs.offer(RED, model="preview")) == (400, "invalid_event", "model")
    assert refusal(jobs.offer(b"")) == (400, "invalid_media", "file")
    assert refusal(jobs.post("jobs", content=b"{")) == (400, "invalid_json", None)
    assert refusal(jobs.get("jobs?limit=0")) == (400, "invalid_event", "limit")
    assert set(live.fleet.keys("job:*")) <= before


# Sharing the fleet.


def test_a_job_gives_way_to_a_caller_and_it_costs_no_try(live, jobs, tmp_path):
    job_id = jobs.blocked_until(tmp_path / "go")
    for number in range(2):  # As many times as it has tries.
        with calling(live, jobs, f"urgent-{number}"):
            jobs.until(job_id, status="queued")
        jobs.until(job_id, status="running")
    (tmp_path / "go").touch()
    assert jobs.result(job_id)["text"] == SAYS_RED
    assert jobs.status(job_id)["retries"] == 0


async def test_a_job_waits_out_a_full_pool(live, jobs, tmp_path, monkeypatch):
    """A video job opens a session for each window. If it gave up on a full pool, it would start
    again whenever another job took the slot between two windows."""
    blocker, tries = jobs.blocked_until(tmp_path / "go"), itertools.count()

    class CountingLink(GatewayLink):
        def open(self, *args):
            if next(tries) == 2:
                (tmp_path / "go").touch()
            return super().open(*args)

    monkeypatch.setattr(attempt, "_MAX_WAIT_S", 0.01)
    settings = PlaneSettings(**dict(live.fleet.settings))
    async with CountingLink(settings).connected() as link, JobStore(settings).connected() as store:
        job = structs.replace(await store.find(blocker), id="another")
        another = attempt.JobAttempt(job, store, link, None, 1)
        async with another.session(None, in_order()) as outputs:
            assert isinstance(await anext(outputs), Opened)
    assert jobs.result(blocker)["text"] == SAYS_RED


def test_jobs_for_an_empty_pool_ask_for_a_worker_and_hold_up_no_others(live, jobs):
    waiting = [jobs.submit(wav(tone(1))) for _ in range(CONCURRENCY + 3)]
    series = 'duplexfleet_fleet_waiting_jobs{kind="voice"}'
    until(lambda: metric(live.gateway.get("/metrics").text, series) == CONCURRENCY)
    until(lambda: metric(probe(live, "/metrics").text, "duplexfleet_jobs_queued") == 3)
    assert metric(live.gateway.get("/metrics").text, "duplexfleet_fleet_has_job_runner") == 1
    assert jobs.result(jobs.submit(RED, "a.png"))["text"] == SAYS_RED

    client = live.fleet.redis.client
    keys = [*live.fleet.keys(), *client.scan_iter(f"arq:*{live.fleet.prefix}*")]
    lasting = [key for key in keys if client.ttl(key) == -1]
    assert [key for key in lasting if not re.search(":(keys|usage:.*|chore:.*)$", str(key))] == []
    for key in live.fleet.keys("chore:*"):  # These get their expiry just after they are made.
        until(lambda key=key: client.ttl(key) != -1)

    for job_id in waiting:
        assert jobs.delete(f"jobs/{job_id}").json()["status"] == "cancelled"
    until(lambda: metric(live.gateway.get("/metrics").text, series) == 0)
    assert live.fleet.keys("job-queue:transcribe") == []


def test_a_tenant_sees_only_its_own_jobs(live, jobs, tenant):
    ours, theirs = tenant("acme"), tenant("globex")
    ids = [ours.submit(RED, "a.png") for _ in range(3)]
    assert [ours.result(job_id)["text"] for job_id in ids] == [SAYS_RED] * 3
    for method, path in [("GET", ""), ("GET", "/result"), ("POST", "/cancel"), ("DELETE", "")]:
        others = ids[0], "job_" + "0" * 32, f"{ids[0]}:result"
        answers = [theirs.request(method, f"jobs/{job_id}{path}") for job_id in others]
        assert {(answer.status_code, answer.text) for answer in answers} == {(404, answers[1].text)}
    assert theirs.listed() == []
    assert tenant("acme").listed() == jobs.listed(limit=3) == ids[::-1]
    assert jobs.status(ids[0])["tenant"] == "acme"
    until(lambda: live.fleet.redis.client.hget(live.fleet.key("usage", "acme"), "sessions"))

    page = ours.get("jobs?limit=2").json()
    assert (page["has_more"], page["after"]) == (True, ids[1])
    assert ours.delete(f"jobs/{ids[1]}").json()["deleted"]
    assert ours.listed(after=ids[1]) == [ids[0]]
    assert live.fleet.keys(f"job:{ids[1]}*") == []


def test_it_takes_a_key_and_no_browser_secret(live, jobs):
    for credential in ("wrong", jobs.post("realtime/client_secrets").json()["value"]):
        with Jobs(live.gateway, credential) as stranger:
            for response in (stranger.get("jobs"), stranger.offer(RED, "a.png")):
                assert refusal(response) == (401, "unauthorized", None)


def test_a_keys_models_hold_and_its_revocation_fails_what_is_queued(live, jobs, tenant, tmp_path):
    limited = tenant("limited", models=("vision", "preview"))
    assert refusal(limited.offer(wav(tone(1)))) == (403, "model_not_allowed", "model")
    assert limited.result(limited.submit(prompt="a", seconds=0.1))["model"] == "preview"
    blocker = jobs.blocked_until(tmp_path / "go")
    job_id = limited.submit(RED, "a.png")
    with_plane(live.fleet, lambda plane: plane.credentials.revoke_key(limited.key))
    assert jobs.failure(job_id)["code"] == "unauthorized"
    jobs.delete(f"jobs/{blocker}")


def test_the_runner_is_observable_and_logs_no_content(live, jobs):
    series = 'duplexfleet_job_turns_total{outcome="completed",type="describe"}'
    before = metric(probe(live, "/metrics").text, series)
    job_id = jobs.submit(RED, "secret.png", question="a secret")
    live.runner.wait_for_line(f"job {job_id}: completed")
    assert metric(probe(live, "/metrics").text, series) > before
    assert [probe(live, path).status_code for path in ("/health", "/ready")] == [200, 200]
    lines = [json.loads(line) for line in live.runner.log.splitlines()]
    (opened,) = [line for line in lines if line["message"].startswith(f"job {job_id}: session")]
    assert re.fullmatch("[0-9a-f]{32}", opened["session"])
    assert "secret" not in live.runner.log + live.gateway.log
