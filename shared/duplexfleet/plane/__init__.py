"""The data plane: everything that touches Redis. `docs/redis.md` describes the contract."""
