"""A real Redis Cluster on the loopback interface."""

import contextlib

import redis
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from tests.support.processes import Redis, free_port
from tests.support.waiting import until

NODE_TIMEOUT_MS = 2000


class Cluster(contextlib.ExitStack):
    """Primaries that share the slots equally, each with a replica. It stands in for a `Redis`.

    With a long `node_timeout_ms`, a busy machine sets off no failover.
    """

    def __init__(self, folder, *options, primaries=3, has_replicas=True, node_timeout_ms=60_000):
        super().__init__()
        self._folder = folder
        self._options = (
            *("--cluster-enabled", "yes", "--cluster-require-full-coverage", "no"),
            *("--cluster-node-timeout", node_timeout_ms, "--repl-diskless-sync-delay", 0),
            *options,
        )
        self.nodes = []
        try:
            self._start(primaries, has_replicas)
        except BaseException:
            self.close()
            raise

    def _start(self, primaries, has_replicas):
        for number in range(primaries):
            first, end = (REDIS_CLUSTER_HASH_SLOTS * n // primaries for n in (number, number + 1))
            node = self._start_node()
            ask(node, "CLUSTER", "SET-CONFIG-EPOCH", number + 1)
            ask(node, "CLUSTER", "ADDSLOTSRANGE", first, end - 1)
        replicas = [self._start_node() for _ in range(primaries * has_replicas)]
        self._meet()
        for primary, replica in zip(self.nodes, replicas, strict=False):
            ask(replica, "CLUSTER", "REPLICATE", primary.id)
        for replica in replicas:
            until(lambda r=replica: r.client.info()["master_link_status"] == "up")
        for node in self.nodes:
            until(lambda n=node: _knows_every_slot(n))
            until(lambda n=node: ask(n, "CLUSTER", "NODES").count(b"slave") == len(replicas))
        self.url = "redis+cluster://" + ",".join(f"127.0.0.1:{n.port}" for n in self.nodes)
        self.client = self.enter_context(
            redis.RedisCluster("127.0.0.1", self.nodes[0].port, require_full_coverage=False)
        )

    def _start_node(self, *own_options):
        bus_port = free_port()
        (folder := self._folder / f"node-{bus_port}").mkdir()
        options = *self._options, *own_options, "--cluster-port", bus_port
        node = self.enter_context(Redis(folder, *options))
        node.bus_port, node.id = bus_port, ask(node, "CLUSTER", "MYID")
        self.nodes.append(node)
        return node

    def _meet(self):
        """Each pair is introduced, because gossip would take seconds."""
        for number, node in enumerate(self.live):
            for other in self.live[:number]:
                if other.id not in ask(node, "CLUSTER", "NODES"):
                    ask(node, "CLUSTER", "MEET", "127.0.0.1", other.port, other.bus_port)
        for node in self.live:
            until(lambda n=node: all(o.id in ask(n, "CLUSTER", "NODES") for o in self.live))

    @property
    def live(self):
        return [node for node in self.nodes if not node.has_exited]

    @property
    def primaries(self):
        return [node for node in self.live if node.client.info()["role"] == "master"]

    def add_primary(self):
        node = self._start_node()
        self._meet()
        until(lambda: _knows_every_slot(node))
        return node

    def owner(self, tag):
        """The primary that says that it serves this hash tag, or None."""
        slot = key_slot(tag.encode())
        for node in self.live:
            for first, last, (_, port, *_), *_ in ask(node, "CLUSTER", "SLOTS"):
                if first <= slot <= last and port == node.port:
                    return node
        return None

    def replica_of(self, primary):
        return next(n for n in self.live if n.client.info().get("master_port") == primary.port)

    @contextlib.contextmanager
    def moving(self, tag, target):
        """Move a tag's slot as `redis-cli --cluster reshard` does. The block runs half way."""
        slot, source = key_slot(tag.encode()), self.owner(tag)

        def move(count):
            if keys := ask(source, "CLUSTER", "GETKEYSINSLOT", slot, count):
                ask(source, "MIGRATE", "127.0.0.1", target.port, "", 0, 10_000, "KEYS", *keys)

        ask(target, "CLUSTER", "SETSLOT", slot, "IMPORTING", source.id)
        ask(source, "CLUSTER", "SETSLOT", slot, "MIGRATING", target.id)
        move(ask(source, "CLUSTER", "COUNTKEYSINSLOT", slot) // 2)
        yield
        move(100_000)
        for node in dict.fromkeys([target, source, *self.primaries]):
            ask(node, "CLUSTER", "SETSLOT", slot, "NODE", target.id)


def _knows_every_slot(node):
    info = ask(node, "CLUSTER", "INFO")
    return b"cluster_state:ok" in info and b"slots_ok:%d" % REDIS_CLUSTER_HASH_SLOTS in info


def ask(node, *words):
    """The reply as Redis gave it, which redis-py would otherwise parse."""
    return node.client.execute_command(words[0].encode(), *words[1:])
