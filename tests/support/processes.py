"""Real Redis servers, gateways and workers, as child processes of the test run."""

import contextlib
import itertools
import os
import re
import signal
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import httpx
import psutil
import redis

from duplexfleet.settings import RedisSettings
from duplexfleet_ops.launch.private_redis import find_redis_server
from tests.support.waiting import PATIENCE_S, until

ROOT = Path(__file__).parents[2]
DUPLEXFLEET = str(Path(sys.executable).with_name("duplexfleet"))
PROBE = ("probe", "--adapter", "tests.support.probe:Probe")
# However busy the machine is, it refuses nobody for being late.
TINY_LOCKSTEP = ("lockstep", "--model", "random-tiny", "--device", "cpu", "--max-tick", 60)
# Without `verify`, each request would first read all the system's certificates.
PLAIN_HTTP = {"timeout": PATIENCE_S, "trust_env": False, "verify": False}
QUICK = ("--lease-ttl", 1.5)  # For a process that a test kills, so that it is missed sooner.

# A test run in the background inherits an ignored SIGINT, and its children would too.
signal.signal(signal.SIGINT, signal.default_int_handler)

_numbers = itertools.count()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def clean_environment(**extra):
    return {k: v for k, v in os.environ.items() if not k.startswith("DUPLEXFLEET_")} | extra


def run(*args, command=DUPLEXFLEET, cwd=ROOT, **environment):
    return subprocess.run(
        [command, *map(str, args)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=clean_environment(**environment),
        timeout=600,
    )


class Process:
    def __init__(self, command, folder, cwd=ROOT, **environment):
        self._log = folder / f"process-{next(_numbers)}.log"
        with self._log.open("w") as log:
            self.popen = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=cwd,
                env=clean_environment(**environment),
            )
        self.pid = self.popen.pid

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait_for_line(self, pattern, patience_s=PATIENCE_S):
        def found():
            has_exited = self.popen.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not has_exited, self.log
            return match

        return until(found, patience_s)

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


class Gateway(Process):
    def wait_until_listening(self):
        self.url = self.wait_for_line(r'listening on (ws://[^\s"]+)["\n]')[1]
        return self

    def get(self, path):
        return httpx.get(self.url.replace("ws", "http") + path, **PLAIN_HTTP)

    def active_sessions(self):
        return self.get("/ready").json()["active_sessions"]

    def models(self):
        return {model["id"]: model for model in self.get("/v1/models").json()["data"]}


class Fleet(contextlib.ExitStack):
    """Fails the test if any of its processes logs a traceback that was not expected."""

    def __init__(self, redis, folder):
        super().__init__()
        self.redis = redis
        self.redis_url = redis.url
        self.folder = folder
        self.prefix = f"test-{uuid.uuid4().hex}"
        self.expects_tracebacks = False
        self._processes = []
        self.callback(self._check_logs)

    @property
    def settings(self):
        return RedisSettings(redis_url=self.redis_url, redis_prefix=self.prefix)

    def command(self, *args, **options):
        """Run one of the operator's commands against this fleet."""
        return run(*args, "--redis-url", self.redis_url, "--redis-prefix", self.prefix, **options)

    def gateway(self, *flags):
        return self._start(Gateway, "gateway", "--port", 0, *flags).wait_until_listening()

    def worker(self, *args, wait=True):
        worker = self._start(Process, "worker", *args)
        if wait:
            worker.wait_for_line("serving ", patience_s=280)  # It may have weights to download.
        return worker

    def workers(self, count, *args):
        started = [self.worker(*args, wait=False) for _ in range(count)]
        for worker in started:
            worker.id = worker.wait_for_line(r"serving .* as (\S+)\n", patience_s=280)[1]
        return started

    def sessions(self):
        """The record of each session that is open, by the name that its client knows."""
        records = map(self.redis.client.hgetall, self.keys("session:" + "?" * 32))
        texts = [{k.decode(): v.decode() for k, v in record.items()} for record in records]
        return {r.get("name"): r for r in texts if r.get("worker_until", "0") != "0"}

    def holder(self, workers):
        """The worker that has the fleet's one session."""
        (record,) = self.sessions().values()
        return next(worker for worker in workers if worker.id == record["worker"])

    def keys(self, pattern="*"):
        return sorted(
            k.decode() for k in self.redis.client.scan_iter(f"{self.prefix}:v1:{pattern}")
        )

    def _start(self, kind, *args):
        where = ["--redis-url", self.redis_url, "--redis-prefix", self.prefix]
        self._processes.append(self.enter_context(kind([DUPLEXFLEET, *args, *where], self.folder)))
        return self._processes[-1]

    def _check_logs(self):
        for process in self._processes:
            print(process.log)
            assert self.expects_tracebacks or "Traceback" not in process.log
