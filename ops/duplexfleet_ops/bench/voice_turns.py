"""What `bench voice` asks of both sides, and what it notes of each turn."""

import re
from dataclasses import dataclass

STAGES = "silence", "recognition", "language", "speech"
QUESTION = "Write three short sentences about {}."
# Those on which the default model for a CPU does count to three.
TOPICS = "the moon", "elephants", "the ocean", "music", "dogs", "mountains", "apples", "lions"


@dataclass(frozen=True)
class Turn:
    heard: str
    text: str
    tokens: int
    stage_s: list[float]  # From the end of speech to the first audio, by `STAGES`.

    @property
    def wait_s(self) -> float:
        return sum(self.stage_s)

    @property
    def sentences(self) -> int:
        return len(re.findall(r"\D[.!?](?:\s|$)", self.text))
