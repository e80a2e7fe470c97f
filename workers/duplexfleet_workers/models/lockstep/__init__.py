"""Models that listen and speak at once, 80 ms at a time. `docs/lockstep.md` is the guide."""
