"""What `bench voice` asks of both sides, and what it notes of each turn."""

import re
from dataclasses import dataclass

STAGES = "silence", "recognition", "language", "speech"
INSTRUCTIONS = "You are a voice assistant. Answer in exactly three short sentences."
TOPICS = "Paris", "the moon", "coffee", "elephants", "the ocean", "London", "winter", "music"


@dataclass(frozen=True)
class Turn:
    text: str
    tokens: int
    stage_s: list[float]  # From the end of speech to the first audio, by `STAGES`.

    @property
    def wait_s(self) -> float:
        return sum(self.stage_s)

    @property
    def sentences(self) -> int:
        return len(re.findall(r"\D[.!?](?:\s|$)", self.text))
