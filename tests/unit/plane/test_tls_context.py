from types import SimpleNamespace

import pytest

from duplexfleet.plane.redis import server


@pytest.mark.parametrize(
    "url", ["rediss://host", "rediss+cluster://one,two", "rediss+sentinel://one,two/service"]
)
def test_connections_share_their_certificates_until_those_are_due_to_be_read_again(
    url, monkeypatch
):
    clock = SimpleNamespace(monotonic=lambda: 1000.0)
    monkeypatch.setattr(server, "time", clock)
    redis = server.RedisServer(url)

    def context(address=None):
        return redis.connection(address).ssl_context.get()

    first = context()
    assert context(("another", 6379)) is first
    clock.monotonic = lambda: 1005.0
    assert context() is context() is not first
    assert context().check_hostname
