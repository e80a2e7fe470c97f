"""The three routes of the lockstep kind. `docs/lockstep-protocols.md` is the reference."""
