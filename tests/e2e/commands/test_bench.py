"""The benchmarks run and count truly. Their figures are not judged here."""

import contextlib
import json
import sys
import types

import pytest

from duplexfleet_bench import video
from duplexfleet_bench.vision import command as vision
from duplexfleet_bench.vision_quality import command as vision_quality
from tests.e2e.commands.leaky import DELAY_MS, LEAK_MIB
from tests.support.duplex import MIRROR
from tests.support.footage import circle, clip, plain, word
from tests.support.in_process import environment_with
from tests.support.processes import run


@pytest.fixture
def fleet_in_this_process(in_process_fleet, monkeypatch):
    """For benchmarks that measure no process. The fleet and a baseline then import torch once."""

    @contextlib.asynccontextmanager
    async def fleet_of(kind, slots):
        with environment_with(**kind.settings.as_environment()):
            in_process_fleet.worker(kind.name, "--slots", slots)
        gateway = in_process_fleet.gateway()
        yield types.SimpleNamespace(url=gateway.url, models=list(gateway.models()))

    for benchmark in (video, vision, vision_quality):
        monkeypatch.setattr(benchmark, "fleet_of", fleet_of)


def test_plane_reports_each_process():
    result = run("bench", "plane", "--sessions", 10, "--seconds", 1, "--frame-ms", 100, "--json")
    report = json.loads(result.stdout)
    assert report["frames"] == {"sent": 200, "lost": 0, "repeated": 0, "reordered": 0}
    assert set(report["cpu_us_per_frame"]) == {"gateway", "redis", "worker", "generator"}
    assert 0 < report["round_trip_ms"]["p50"] <= report["round_trip_ms"]["p99"]
    for growth in report["memory_growth_mib"], report["second_half_memory_growth_mib"]:
        assert set(growth) == {"gateway", "redis", "worker"}


def test_plane_reports_each_node_of_a_cluster(bench):
    small = "--sessions", 10, "--seconds", 1, "--frame-ms", 100, "--json"
    result = bench("plane", "--cluster", "--primaries", 2, *small)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["frames"] == {"sent": 200, "lost": 0, "repeated": 0, "reordered": 0}
    nodes = {"primary_1", "primary_2", "shared_keys_node", "idle_node"}
    assert set(report["2_primaries"]["cpu_us_per_frame"]) > nodes
    assert {"busiest_percent", "shared_keys_percent"} < set(report["2_primaries"])


def beside(bench, what, *flags):
    small = "--sessions", 20, "--seconds", 0.5, "--frame-ms", 100, "--json", *flags
    result = bench("plane", "--beside", what, *small)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_plane_gives_the_peer_and_the_fleet_the_same_work(bench, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", oracles := f"{sys.prefix}/oracles")
    monkeypatch.syspath_prepend(oracles)
    report = beside(bench, "peer")
    assert report["frames"] == {"sent": 3 * 300, "lost": 0, "repeated": 0, "reordered": 0}
    assert set(report["cpu_over_peer"]) == {"gateway", "all"}


def test_plane_gives_the_release_and_the_fleet_the_same_work(bench):
    report = beside(bench, "release")
    assert report["frames"] == {"sent": 2 * 300, "lost": 0, "repeated": 0, "reordered": 0}
    assert set(report["cpu_over_release"]) == {"gateway", "redis", "worker", "all"}


def test_plane_loses_nothing_beside_a_flood(bench):
    assert beside(bench, "flood", "--resume")["frames"]["sent"] == 2 * 300


def test_idle_sessions_need_no_more_connections(bench):
    report = beside(bench, "idle")
    # Four for each process, the launcher's, and the one that listens.
    assert 0 < report["20_sessions"]["redis_sockets"] <= 10


def test_load_finds_what_a_fleet_admits_and_what_it_answers_too_late(bench, in_process_fleet):
    fleet = in_process_fleet
    workers = [
        fleet.worker(*kind, wait=False)
        for kind in (("echo", "--slots", 2), ("lockstep", *MIRROR[1:]))
    ]
    where = "--url", fleet.gateway("--auth-token", "sesame").url, "--seconds", 0.5, "--json"
    for worker in workers:
        worker.wait_for_line("serving ")

    def found(*flags):
        result = bench("load", *where, "--auth-token", "sesame", "--callers", 2, *flags)
        report = json.loads(result.stdout)
        return report["callers_held"], report["limited_by"]

    assert found("--late-ms", 60_000) == (2, "admission")
    assert found("--model", "mirror", "--late-ms", 60_000, "--max-callers", 2) == (
        2,
        "--max-callers",
    )
    assert found("--late-ms", 0.001, "--callers", 1)[0] == 0
    assert "check the token" in bench("load", *where).stderr


@pytest.mark.usefixtures("fleet_in_this_process")
def test_video_times_interactions(bench):
    small = "--model preview --size 64x64 --seconds 4 --starts 1"
    result = bench("video", *small.split(), "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert 0 < report["to_affected_chunk_ms"]["max"] <= report["to_its_playback_ms"]["max"] + 1


def test_a_long_call_shows_what_an_adapter_accumulates(bench):
    leaky = "--adapter", "tests.e2e.commands.leaky:LeakyEcho"
    result = bench("long", "--kind", "echo", "--usual", 2, *leaky, "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert list(report["stretches"])[-2:] == ["tenth 10", "fresh call"]
    first, *_, last, _ = report["stretches"].values()
    # Only lower bounds, which a slow machine cannot break. 18 frames come before the last tenth.
    assert last["p50_ms"] > 18 * DELAY_MS
    assert last["worker_mib"] - first["worker_mib"] > 14 * LEAK_MIB
    growth = report["memory_last_over_first"]
    assert growth["worker"]["p50"] > max(growth["gateway"]["p50"], 1.1)
    assert first["redis_mib"] > 0


@pytest.mark.slow
@pytest.mark.usefixtures("fleet_in_this_process")
def test_vision_gives_both_sides_the_same_work(bench, half_size_smolvlm, monkeypatch, tmp_path):
    fleets, start_fleet = [], vision.fleet_of

    @contextlib.asynccontextmanager
    async def fleet_as_release(release, kind, slots):
        async with start_fleet(kind, slots) as fleet:
            fleets.append(fleet)
            yield fleet.url

    monkeypatch.setattr(vision, "release_gateway", fleet_as_release)
    monkeypatch.setattr(vision, "fleet_of", lambda *_: contextlib.nullcontext(fleets[0]))
    footage, events = tmp_path / "camera.mp4", tmp_path / "events.csv"
    clip([circle()] * 2 + [word("STOP")] * 3, fps=1, path=footage)
    events.write_text("start_s,end_s,what\n2,,sign\n")
    small = "--sessions 1 --windows 1 --rounds 1 --window-size 2 --max-new-tokens 8 --device cpu"
    files = "--model", half_size_smolvlm, "--footage", footage, "--events", events
    result = bench("vision", *small.split(), *files, "--tuned-baseline", "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert (report["windows"], report["identical_remarks"]) == (1, 1)
    assert (report["events"]["played"], report["events"]["timed"]) == (1, 1)
    assert min(report["first_word_s"].values()) > 0


@pytest.mark.usefixtures("fleet_in_this_process")
def test_vision_quality_judges_each_crops_remarks_by_its_own_events(bench, tmp_path):
    half_dark = plain("white")
    half_dark.paste("black", (0, 0, 32, 48))
    footage, events = tmp_path / "camera.mp4", tmp_path / "events.csv"
    clip([plain("white")] * 2 + [half_dark], fps=1, path=footage)
    events.write_text("start_s,end_s,what,crop\n0,2,person,32x48+0+0\n0,2,lamp,32x48+32+0\n")
    flags = "--quality --speed 100 --adapter examples.darkness_alarm:hooks --json"
    result = bench("vision", *flags.split(), "--footage", footage, "--events", events)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert (report["frames"], report["events"]) == (6, {"listed": 2, "noticed": 1})
    assert report["frames_with_nobody"] == {"remarks": 1, "claim_a_person": 0}
