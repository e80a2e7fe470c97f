"""Trying a kernel or a graph against the plain path, before any caller depends on it."""

import logging
from collections.abc import Callable

log = logging.getLogger(__name__)


class SelfChecks:
    """Runs one model's checks, and keeps the names of those that failed.

    A model sets its `failed_self_checks` to `failed`, and the runtime shows them to operators.
    """

    def __init__(self) -> None:
        self.passed: list[str] = []
        self.failed: list[str] = []

    def passes(self, name: str, check: Callable[[], None]) -> bool:
        """`check` raises on a mismatch. If this returns False, take the plain path."""
        try:
            check()
        except Exception as error:  # A compiler or a driver can raise nearly any type.
            cause = f"{type(error).__name__}: {error}"
            log.warning("self-check failed, so a slower path replaces the %s (%s)", name, cause)
            self.failed.append(name)
            return False
        self.passed.append(name)
        return True
