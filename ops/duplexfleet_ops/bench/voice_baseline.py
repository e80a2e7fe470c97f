"""The way that a plain server runs a voice cascade, for `bench voice` to compare with.

It is spared some costs of a real one: no network, no Redis, and no voice activity detection.
"""

import asyncio
import time

import numpy as np
import torch
import transformers

from duplexfleet.errors import SetupError
from duplexfleet.media.audio import Samples, resample
from duplexfleet_ops.bench.voice_speaker import Speaker
from duplexfleet_ops.bench.voice_turns import Turn
from duplexfleet_workers.models import hub
from duplexfleet_workers.models.text.cpu_kernels import pack_linears
from duplexfleet_workers.models.voice.loading import WRITERS, recognizer_name, writer_name
from duplexfleet_workers.models.voice.replies.piper import RATE_HZ
from duplexfleet_workers.models.voice.settings import VoiceSettings

_WHISPER_HZ = 16_000


class Baseline:
    def __init__(self, settings: VoiceSettings, tuned: bool) -> None:
        device, dtype = hub.placement(settings)
        names = recognizer_name(settings, device), writer_name(settings, device)
        if hub.architecture_of(names[1]) not in WRITERS:
            raise SetupError("bench voice measures the cascade: give --model a language model")
        ears, mind = hub.download(names[0], "--asr-model"), hub.download(names[1])
        with hub.loading("the baseline", device, dtype):
            self._processor = transformers.WhisperProcessor.from_pretrained(ears)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(mind)
            whisper = transformers.WhisperForConditionalGeneration.from_pretrained(
                ears, dtype=dtype
            )
            writer = transformers.AutoModelForCausalLM.from_pretrained(mind, dtype=dtype)
        self._whisper, self._writer = whisper.to(device), writer.to(device)
        if tuned:
            pack_linears(self._whisper.model.encoder, usual_rows=1024)
            pack_linears(self._whisper, usual_rows=16)
            pack_linears(self._writer, usual_rows=16)
        self.speaker = Speaker(settings.tts_voice)
        self._settings = settings
        self._lock = asyncio.Lock()
        self.models = ", ".join([*names, self.speaker.voice.name])
        self.device = f"{device}, {str(dtype).removeprefix('torch.')}"

    async def turn(self, question: Samples, ours: Turn) -> Turn:
        """It answers the fleet's transcript, since even a capital letter changes a reply."""
        async with self._lock:
            return await asyncio.to_thread(self._answer, question, ours)

    @torch.inference_mode()
    def _answer(self, question: Samples, ours: Turn) -> Turn:
        times = [time.monotonic()]
        heard = self._recognise(question)
        times.append(time.monotonic())
        text, tokens = self._write(ours.heard)
        times.append(time.monotonic())
        self.speaker.say(text)
        times.append(time.monotonic())
        return Turn(heard, text, tokens, [ours.stage_s[0], *np.diff(times).tolist()])

    def _recognise(self, question: Samples) -> str:
        samples = resample(question, RATE_HZ, _WHISPER_HZ)
        inputs = self._processor(samples, sampling_rate=_WHISPER_HZ, return_tensors="pt")
        is_multilingual = self._whisper.generation_config.is_multilingual
        tokens = self._whisper.generate(
            inputs.input_features.to(self._whisper.device, self._whisper.dtype),
            **{"language": self.speaker.voice.language} if is_multilingual else {},
        )
        return str(self._processor.decode(tokens[0], skip_special_tokens=True)).strip()

    def _write(self, heard: str) -> tuple[str, int]:
        system = {"role": "system", "content": self._settings.instructions}
        inputs = self._tokenizer.apply_chat_template(
            [system, {"role": "user", "content": heard}],
            add_generation_prompt=True,
            enable_thinking=False,
            return_tensors="pt",
            return_dict=True,
        ).to(self._writer.device)
        output = self._writer.generate(
            **inputs, max_new_tokens=self._settings.max_new_tokens, do_sample=False
        )
        new = output[0, inputs.input_ids.shape[1] :].tolist()
        tokens = [token for token in new if token not in self._tokenizer.all_special_ids]
        return str(self._tokenizer.decode(tokens)).strip(), len(tokens)
