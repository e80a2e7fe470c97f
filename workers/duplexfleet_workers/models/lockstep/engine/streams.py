"""How the 17 token streams line up in time, in a call and in the prompt before it.

A step leaves a *record*: the nine tokens that it sampled and the eight codes that it heard. The
temporal model reads a *column*: the last step's record, but with the first code heard in this one.
Each side's other seven codebooks run a step behind, so a frame of speech spans two records.
"""

import numpy as np
from numpy.typing import NDArray

from duplexfleet_workers.models.lockstep.engine.calls import STREAMS, Priming
from duplexfleet_workers.models.lockstep.engine.mimi import CODEBOOK_ENTRIES, CODEBOOKS

Tokens = NDArray[np.int64]

TEXT, AGENT, CALLER = 0, 1, 1 + CODEBOOKS  # Where each begins among the streams.
SAMPLED_STREAMS = CALLER
IS_DELAYED = ~np.isin(np.arange(STREAMS), (TEXT, AGENT, CALLER))
PAD_TOKEN = 3

# PersonaPlex was trained on prompts in which it is silent and the caller is a sine tone.
SILENCE_CODES = (948, 243, 1178, 546, 1736, 1030, 1978, 2008)
SINE_CODES = (430, 1268, 381, 1611, 1095, 1495, 56, 472)
PROMPT_RECORD: Tokens = np.array([PAD_TOKEN, *SILENCE_CODES, *SINE_CODES])
_PAUSE_FRAMES = 6


def initial_record(text_vocabulary: int) -> Tokens:
    """Each stream starts with the token just past its vocabulary."""
    return np.array([text_vocabulary, *[CODEBOOK_ENTRIES] * (STREAMS - 1)])


def prompt_columns(priming: Priming, initial: Tokens) -> Tokens:
    """The prompt after the voice's embeddings, as [position, stream]: pause, persona, pause."""
    voice = priming.voice
    if voice is None and not priming.persona_tokens:
        return np.empty((0, STREAMS), np.int64)
    pause = [PAD_TOKEN] * _PAUSE_FRAMES
    # Without a voice, the initial tokens take the place of the pause's first frame.
    text = [*[PAD_TOKEN] * bool(voice), *pause, *priming.persona_tokens, *pause]
    columns = np.tile(PROMPT_RECORD, (len(text), 1))
    columns[:, TEXT] = text
    columns[0] = voice.next_tokens if voice else initial
    columns[1, IS_DELAYED] = (voice.delayed_tokens if voice else initial)[IS_DELAYED]
    return columns


def columns_of(records: Tokens) -> Tokens:
    """What was read in the step of each record but the first."""
    columns = records[:-1].copy()
    columns[:, CALLER] = records[1:, CALLER]
    return columns


def speech_of(records: Tokens) -> Tokens:
    """The agent's frames, as [frame, codebook], that those same steps completed."""
    codes = np.where(IS_DELAYED, records[1:], records[:-1])[:, AGENT:CALLER]
    whole: Tokens = codes[(codes < CODEBOOK_ENTRIES).all(axis=1)]
    return whole
