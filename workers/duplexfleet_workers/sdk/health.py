"""How a model tells the runtime whether its parts work."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class StageHealth:
    """One part of a model that can fail by itself, such as a server that the model calls.

    The model writes it, and the runtime exports it as metrics. While any stage is down, the worker
    gets sessions only if no worker with all of its stages up accepts them.
    """

    name: str
    is_up: bool = True
    requests: int = 0
    retries: int = 0
    failures: int = 0  # Requests that failed for good, after any retry.
    on_first_output: Callable[[float], None] = lambda waited_s: None
    # Requests that were made before the caller's turn had ended, by whether a response used them.
    guesses_kept: int = 0
    guesses_dropped: int = 0
