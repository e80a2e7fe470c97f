"""Real Redis servers, gateways and workers, as child processes of the test run."""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import psutil
import redis

from duplexfleet.plane.redis.keys import CONTROL, LAYOUT, Keys, partition_of
from duplexfleet.process.settings import RedisSettings
from duplexfleet_ops.launch.private_redis import find_redis_server
from tests.support.forked import ForkedCommand
from tests.support.running import PLAIN_HTTP as PLAIN_HTTP
from tests.support.running import GatewayRoutes, Running
from tests.support.services import GatewayService, Service
from tests.support.waiting import PATIENCE_S

ROOT = Path(__file__).parents[2]
DUPLEXFLEET = str(Path(sys.executable).with_name("duplexfleet"))
PROBE = ("probe", "--adapter", "tests.support.probe:Probe")
# `--max-tick` keeps this worker from refusing callers when a busy machine makes it late.
TINY_LOCKSTEP = ("lockstep", "--model", "random-tiny", "--device", "cpu", "--max-tick", 60)
LOAD_TIMEOUT_S = 280  # A worker may have weights to download.
# For a process that a test kills or freezes, so that its sessions are taken over sooner.
QUICK = ("--lease-ttl", 1.5)

# A test run in the background inherits an ignored SIGINT or SIGHUP, and its children would too.
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)
signal.signal(signal.SIGINT, signal.default_int_handler)

_numbers = itertools.count()
_run_folders = tempfile.TemporaryDirectory(prefix="duplexfleet-tests-")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def apart_from_other_fleets():
    """A command with these variables finds no running `up`, and an `up` is found by none."""
    return {"DUPLEXFLEET_RUN_DIR": f"{_run_folders.name}/{uuid.uuid4().hex}"}


def clean_environment(**extra):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("DUPLEXFLEET_")}
    return inherited | apart_from_other_fleets() | extra


def key_in(prefix, is_on_cluster, name, identifier=""):
    """The stored name of one of `LAYOUT`'s keys."""
    tag = partition_of(identifier) if LAYOUT[name].startswith("session:") else CONTROL
    return Keys(prefix, tag * is_on_cluster)(name, identifier)


def run(*args, command=DUPLEXFLEET, cwd=ROOT, **environment):
    return subprocess.run(
        [command, *map(str, args)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=clean_environment(**environment),
        timeout=600,
    )


class Process(Running):
    """A child process. Leaving its block kills it and its descendants."""

    def __init__(self, command, folder, cwd=ROOT, is_forked=False, **environment):
        self._log = folder / f"process-{next(_numbers)}.log"
        command, environment = list(map(str, command)), clean_environment(**environment)
        with self._log.open("w") as log:
            if is_forked:
                self.popen = ForkedCommand(command[1:], self._log, cwd, environment)
            else:
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                self.popen = subprocess.Popen(command, cwd=cwd, env=environment, **streams)
        self.pid = self.popen.pid

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def has_exited(self):
        return self.popen.poll() is not None

    def signal(self, number):
        self.popen.send_signal(number)

    def wait(self):
        return self.popen.wait(PATIENCE_S)

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.popen.poll() is None:
            for process in [psutil.Process(self.pid), *self.descendants()]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.wait()


class Redis(Process):
    """A private server on a free port of the loopback interface, and a `client` of it."""

    def __init__(self, folder, *options, port=None, config=()):
        self.port = port or free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis(port=self.port, host="127.0.0.1")
        basics = ["--bind", "127.0.0.1", "--port", self.port, "--dir", folder]
        persistence = [] if config else ["--save", ""]
        super().__init__([find_redis_server(), *config, *basics, *persistence, *options], folder)
        self.wait_for_line("(?i)ready to accept|sentinel id")

    def __exit__(self, *_):
        self.client.close()
        super().__exit__()


class Gateway(GatewayRoutes, Process):
    pass


class Fleet(contextlib.ExitStack):
    """Gateways, workers and job runners under one key prefix, each in a process of its own.

    A process is forked with its imports done (see forked.py), except for a model's. So for a worker
    that imports torch, and that the test neither kills, freezes nor signals, pass
    `in_process=True`: it then runs as a thread (see services.py).

    Leaving its block ends them all, and fails the test if any has logged a traceback, unless the
    test has set `expects_tracebacks`.
    """

    is_in_process = False  # The default for `in_process`.
    # A busy machine must not make a worker refuse a test's callers. A test's own flags come later.
    worker_flags = ("--max-lag", 600)

    def __init__(self, redis, folder):
        super().__init__()
        self.redis = redis
        self.redis_url = redis.url
        self.folder = folder
        self.prefix = f"test-{uuid.uuid4().hex}"
        self.expects_tracebacks = False
        self._started = []
        self.callback(self._check_logs)

    @property
    def settings(self):
        return RedisSettings(redis_url=self.redis_url, redis_prefix=self.prefix)

    @property
    def flags(self):
        """The flags that point a command at this fleet."""
        return ("--redis-url", self.redis_url, "--redis-prefix", self.prefix)

    def command(self, *args, **options):
        """Run one of the operator's commands against this fleet."""
        return run(*args, *self.flags, **options)

    def gateway(self, *flags, in_process=None):
        args = "gateway", "--port", 0, *flags
        return self._start(Gateway, GatewayService, in_process, args).wait_until_listening()

    def worker(self, kind, *flags, wait=True, in_process=None):
        args = "worker", kind, *self.worker_flags, *flags
        worker = self._start(Process, Service, in_process, args)
        if wait:
            worker.wait_for_line("serving ", patience_s=LOAD_TIMEOUT_S)
        return worker

    def workers(self, count, *args, in_process=None):
        """Start several at once. Each has its `id` in the fleet."""
        started = [self.worker(*args, wait=False, in_process=in_process) for _ in range(count)]
        for worker in started:
            worker.id = worker.wait_for_line(r"serving .* as (\S+)\n", LOAD_TIMEOUT_S)[1]
        return started

    def runner(self, *flags, in_process=None):
        runner = self._start(Process, Service, in_process, ("jobs", *flags))
        runner.wait_for_line("running jobs")
        return runner

    def sessions(self):
        """The record of each session that is open, by the name that its client knows."""
        records = map(self.redis.client.hgetall, self.keys("session:" + "?" * 32))
        texts = [{k.decode(): v.decode() for k, v in record.items()} for record in records]
        return {r.get("name"): r for r in texts if r.get("worker_until", "0") != "0"}

    def holder(self, workers):
        """The worker that owns the fleet's one session."""
        (record,) = self.sessions().values()
        return next(worker for worker in workers if worker.id == record["worker"])

    def keys(self, pattern="*"):
        """On a cluster, `pattern` is matched after any hash tag."""
        match = f"{self.prefix}:v1:{'{*}:' * self.is_on_cluster}{pattern}"
        return sorted({key.decode() for key in self.redis.client.scan_iter(match, count=10_000)})

    def key(self, name, identifier=""):
        return key_in(self.prefix, self.is_on_cluster, name, identifier)

    @property
    def is_on_cluster(self):
        return isinstance(self.redis.client, redis.RedisCluster)

    def __exit__(self, *details):
        for each in self._started:  # Each thread takes a moment to stop, so all are told at once.
            if isinstance(each, Service):
                each.signal(signal.SIGINT)
        return super().__exit__(*details)

    def _start(self, process_type, service_type, in_process, args):
        args = [*args, *self.flags]
        if self.is_in_process if in_process is None else in_process:
            started = service_type(*args)
        else:
            started = self._launch(process_type, args)
        self._started.append(self.enter_context(started))
        return started

    def _launch(self, process_type, args):
        return process_type([DUPLEXFLEET, *args], self.folder, is_forked=True)

    def _check_logs(self):
        for each in self._started:
            print(each.log)
            assert self.expects_tracebacks or "Traceback" not in each.log
