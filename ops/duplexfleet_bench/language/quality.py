"""Perplexity and right answers of the default engine, beside float32 on the same weights."""

import csv
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer

from duplexfleet_bench.harness import Report, perplexity_ratio
from duplexfleet_bench.language.prose import paragraphs
from duplexfleet_workers.models.common import hub
from duplexfleet_workers.models.common.text.decoder import Generation, TextDecoder
from duplexfleet_workers.models.voice.llm.loading import load_decoder
from duplexfleet_workers.models.voice.loading import llm_name
from duplexfleet_workers.models.voice.settings import VoiceSettings

_QUESTIONS = Path(__file__).with_name("questions.csv")
_UNSCORED_TOKENS = 16  # A passage begins as a prompt, and the rest is scored token by token.
_PASSAGE_TOKENS = 96
_ANSWER_TOKENS = 32
_BATCH = 20


def compare(settings: VoiceSettings, samples: int) -> Report:
    device, dtype = hub.placement(settings)
    folder = hub.download(name := llm_name(settings, device))
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
    passages = _passages(tokenizer, samples)
    with _QUESTIONS.open(encoding="utf-8", newline="") as file:
        questions = list(csv.DictReader(file))[:samples]
    prompts = [_prompt(tokenizer, settings.instructions, row["question"]) for row in questions]
    losses, answers, are_right = {}, {}, {}
    sides = {"default": (dtype, hub.is_quantised(settings)), "float32": (torch.float32, False)}
    for side, precision in sides.items():
        with hub.loading(name, device, *precision):
            decoder = load_decoder(folder, device, *precision, settings.trust_remote_code)
        losses[side] = _losses(decoder, passages)
        written = _generate(decoder, [Generation([each], _ANSWER_TOKENS) for each in prompts])
        answers[side] = tokenizer.batch_decode(written)
        are_right[side] = np.array(
            [is_right(a, row["answers"]) for a, row in zip(answers[side], questions, strict=True)]
        )
    return {
        "model": name,
        "scored_tokens": sum(len(passage) - _UNSCORED_TOKENS for passage in passages),
        "perplexity": {side: round(math.exp(each.mean()), 3) for side, each in losses.items()},
        "perplexity_ratio": perplexity_ratio(losses["default"], losses["float32"]),
        "questions": len(questions),
        "right_answers": {side: int(each.sum()) for side, each in are_right.items()},
        "right_only_in": {
            "default": int((are_right["default"] & ~are_right["float32"]).sum()),
            "float32": int((are_right["float32"] & ~are_right["default"]).sum()),
        },
        "identical_answers": sum(map(str.__eq__, answers["default"], answers["float32"])),
    }


def is_right(answer: str, accepted: str) -> bool:
    """Whether `answer` has, as whole words, one of the `accepted` ones, which "|" separates."""
    words = "|".join(map(re.escape, accepted.split("|")))
    return bool(re.search(rf"\b(?:{words})\b", answer, re.IGNORECASE))


def _passages(tokenizer: Any, count: int) -> list[list[int]]:
    """Evenly spaced paragraphs."""
    tokenized = tokenizer(paragraphs(), add_special_tokens=False).input_ids
    passages = [tokens[:_PASSAGE_TOKENS] for tokens in tokenized if len(tokens) >= _PASSAGE_TOKENS]
    return passages[:: max(len(passages) // count, 1)][:count]


def _prompt(tokenizer: Any, instructions: str, question: str) -> list[int]:
    messages = [{"role": "system", "content": instructions}, {"role": "user", "content": question}]
    options = {"add_generation_prompt": True, "enable_thinking": False, "return_dict": False}
    return list(tokenizer.apply_chat_template(messages, **options))


class _Scorer:
    """A chooser that takes the passage's own next token, and notes how unlikely that was."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.losses: list[float] = []
        self._tokens = tokens

    def __call__(self, logits: Tensor) -> int:
        token = self._tokens[len(self.losses)]
        self.losses.append(-float(logits.float().log_softmax(-1)[token]))
        return token


def _losses(decoder: TextDecoder, passages: Sequence[list[int]]) -> Any:
    """Each passage's mean negative log-likelihood, through the steps that serve callers."""
    scorers = [_Scorer(passage[_UNSCORED_TOKENS:]) for passage in passages]
    jobs = [
        Generation([passage[:_UNSCORED_TOKENS]], len(passage) - _UNSCORED_TOKENS, choose=scorer)
        for passage, scorer in zip(passages, scorers, strict=True)
    ]
    _generate(decoder, jobs)
    return np.array([np.mean(scorer.losses) for scorer in scorers])


def _generate(decoder: TextDecoder, jobs: Sequence[Generation]) -> list[list[int]]:
    written: dict[Generation, list[int]] = {job: [] for job in jobs}
    unfinished = list(jobs)
    while batch := unfinished[:_BATCH]:
        for job, outcome in zip(batch, decoder.step(batch), strict=True):
            if isinstance(outcome, Exception):
                raise outcome
            written[job] += outcome[0]
            if outcome[1]:
                unfinished.remove(job)
    return list(written.values())
