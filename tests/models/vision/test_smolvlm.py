"""SmolVLM2-256M on its real weights: against transformers, and end to end."""

import asyncio
import functools
import re

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

from duplexfleet.client import connect
from duplexfleet.errors import SetupError
from duplexfleet.events import Delta, Error, ResponseEnded, ResponseStarted, Text, Visual
from duplexfleet.process.tasks import running
from duplexfleet_bench.quality.packages import folder_of
from duplexfleet_bench.vision_quality.scoring import names_a_person
from duplexfleet_workers.models.common.text.tokens import Vocabulary
from duplexfleet_workers.models.vision.loading import CPU_DEFAULT
from duplexfleet_workers.models.vision.model import VisionModel
from duplexfleet_workers.models.vision.scenes import SceneFrame
from tests.models.vision.test_scenes import bottles
from tests.support import footage
from tests.support.footage import circle, clip, noisy, saved, word
from tests.support.in_process import run_in_process
from tests.support.moves import cut_short, served
from tests.support.offline import Recorder, call, loaded
from tests.support.smolvlm import shared_networks
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

QUESTION = "What is written here?"


def image(picture):
    return Visual("image", saved(picture))


def exact_clip(*pictures):
    """Its frames decode to the very pictures, whose embeddings other tests have made."""
    lossless = {"codec": "libx264rgb", "pix_fmt": "rgb24", "codec_options": {"crf": "0"}}
    return Visual("video", clip(pictures, fps=1, **lossless))


def frames_shown(session):
    responses = session.output.of(ResponseStarted)
    return [[(frame.window, frame.offset_ms) for frame in start.frames] for start in responses]


@pytest.fixture(scope="module")
def _shared_networks():
    with shared_networks():
        yield


@pytest.fixture
async def model(_shared_networks, monkeypatch, request):
    dtype = getattr(request, "param", "auto")
    settings = {"model": CPU_DEFAULT, "device": "cpu", "dtype": dtype, "max_new_tokens": 24}
    async with loaded(VisionModel, **settings) as model:
        network = model._backend.network
        model.encoded, encode = [], network.encode
        monkeypatch.setattr(
            network, "encode", lambda frames: model.encoded.extend(frames) or encode(frames)
        )
        yield model


@functools.cache
def noisy_clip(word_shown, number):
    """Four frames of a word, or else of a circle, with noise that is this clip's own."""
    scene = word(word_shown) if word_shown else circle()
    return clip([noisy(scene, 4 * number + n) for n in range(4)])


def encode_each_picture_once(encoder):
    """Make transformers' own vision encoder reuse its result for a picture that it has seen."""
    forward, results = encoder.forward, {}

    def forward_once(pixel_values, patch_attention_mask, **options):
        keys = [pixels.numpy().tobytes() for pixels in pixel_values]
        for key, pixels, mask in zip(keys, pixel_values, patch_attention_mask, strict=True):
            if key not in results:
                results[key] = forward(pixels[None], mask[None], **options).last_hidden_state
        return BaseModelOutput(torch.cat([results[key] for key in keys]))

    encoder.forward = forward_once


def stock_answers(cases):
    """By transformers alone: its image processor, chat template and `generate`."""
    network = AutoModelForImageTextToText.from_pretrained(CPU_DEFAULT, dtype=torch.float32)
    encode_each_picture_once(network.model.vision_model)
    tokenizer = AutoTokenizer.from_pretrained(CPU_DEFAULT)
    images = SmolVLMImageProcessorPil.from_pretrained(CPU_DEFAULT, do_resize=False)
    block = f"<fake_token_around_image><global-img>{'<image>' * 64}<fake_token_around_image>"
    for pictures, question in cases:
        content = [{"type": "image"}] * len(pictures) + [{"type": "text", "text": question}]
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
        )
        inputs = tokenizer(prompt.replace("<image>", block), return_tensors="pt")
        pixels = images([pictures], do_image_splitting=False, return_tensors="pt")["pixel_values"]
        output = network.generate(
            **inputs, pixel_values=pixels, max_new_tokens=24, do_sample=False, use_cache=True
        )
        new_tokens = output[0, inputs["input_ids"].shape[1] :]
        yield tokenizer.decode(new_tokens, skip_special_tokens=True).strip()


@pytest.mark.parametrize("model", ["float32"], indirect=True)
async def test_answers_equal_generate_alone_and_in_a_batch_and_encode_nothing_twice(model):
    cases = [
        ([word("STOP")], QUESTION),
        ([circle()], "Describe it."),
        ([circle(), word("STOP")], "What was it?"),
    ]
    expected = list(stock_answers(cases))
    batch_sizes, batcher = [], model._backend.streamer._batcher
    step = batcher._step
    batcher._step = lambda jobs: batch_sizes.append(len(jobs)) or step(jobs)
    async with call(model) as first, call(model) as second, call(model) as third:
        sessions = list(zip((first, second, third), cases, strict=True))
        for session, (pictures, question) in sessions:
            await session.settle(*map(image, pictures), Text(question))
        assert max(batch_sizes) == 1
        answers = await asyncio.gather(*(s.settle(Text(question)) for s, (_, question) in sessions))
    assert answers == [[text, text] for text in expected]
    assert max(batch_sizes) == 3
    assert len(model.encoded) == 4


async def test_in_8_bits_an_embedding_is_close_to_float32s_and_the_answer_ignores_the_batch(model):
    pixels = SceneFrame(word("STOP"), model._backend.network.size_px).pixels
    (embedding,) = model._backend.network.encode([pixels])
    async with loaded(VisionModel, model=CPU_DEFAULT, device="cpu", dtype="float32") as exact:
        (expected,) = exact._backend.network.encode([pixels])
    assert 0.001 < (embedding - expected).norm() / expected.norm() < 0.04
    async with call(model) as first, call(model) as second:
        await first.settle(image(word("STOP")), Text(QUESTION))
        await second.settle(image(circle()), Text("Describe it."))
        answers = await asyncio.gather(
            first.settle(Text(QUESTION)), second.settle(Text("Describe it."))
        )
    assert [alone == together for alone, together in answers] == [True, True]


async def test_the_8_bit_encoder_can_be_had_beside_float32_text_only(model):
    settings = {"model": CPU_DEFAULT, "device": "cpu", "int8_encoder": True}
    pixels = SceneFrame(word("STOP"), model._backend.network.size_px).pixels
    async with loaded(VisionModel, dtype="float32", **settings) as mixed:
        assert torch.equal(*(m._backend.network.encode([pixels])[0] for m in (mixed, model)))
    with pytest.raises(SetupError, match="--int8-encoder is for"):
        async with loaded(VisionModel, dtype="bfloat16", **settings):
            pass


async def test_an_unchanged_scene_costs_no_model_call(model):
    async with call(model) as session:
        for seed in range(12):
            still = [noisy(circle(), 4 * seed + n, sigma=12) for n in range(4)]
            assert await session.settle(Visual("video", clip(still, fps=2))) == []
            assert await session.settle(Visual("image", saved(still[0], "JPEG", quality=50))) == []
    assert model.encoded == []


async def test_motion_gets_no_remark_but_a_new_word_or_light_does(model):
    async with call(model) as session:
        assert await session.settle(*map(image, [circle()] * 4 + [circle(shift=100)])) == []
        assert len(model.encoded) == 2
        for picture in (word("STOP"), word("EXIT"), footage.plain("red"), footage.plain("blue")):
            before = len(session.output.texts())
            assert len(await session.settle(image(picture))) == before + 1
    assert "STOP" in session.output.texts()[0]
    assert "EXIT" in session.output.texts()[1]


async def test_a_change_that_comes_and_goes_within_a_clip_is_noticed(model):
    async with call(model) as session:
        await session.settle(*map(image, [circle()] * 3))
        (remark,) = await session.settle(exact_clip(circle(), word("EXIT"), circle()))
    assert remark.startswith("A moment ago: ")
    assert "EXIT" in remark
    assert frames_shown(session) == [[(4, 1000)]]


async def test_a_remark_is_about_the_newest_frame_if_that_is_new_too(model):
    async with call(model) as session:
        await session.settle(*map(image, [word("STOP")] * 3))
        (remark,) = await session.settle(exact_clip(word("STOP"), circle(), word("EXIT")))
    assert ("EXIT" in remark, "ago" in remark, remark.count(".")) == (True, False, 1)
    assert frames_shown(session) == [[(4, 2000)]]


async def test_a_remark_names_a_person_who_comes_and_none_once_she_has_gone(model):
    astronaut = Image.open(folder_of("python3-imageio") / "astronaut.png").convert("RGB")
    flag = astronaut.crop((0, 0, 100, 100))  # With no margin, the model sees a person in this.
    async with call(model) as session:
        await session.settle(*map(image, [flag] * 4 + [astronaut]))
        arrival, departure = await session.settle(image(flag))
    assert frames_shown(session) == [[(5, 0)], [(6, 0)]]
    assert ("astronaut" in arrival, departure.endswith(".")) == (True, True)
    assert not names_a_person(departure)


async def test_a_small_thing_that_goes_opens_the_gate_and_exposure_does_not(model):
    async with call(model) as session:
        dimmed = bottles().point(lambda level: level * 0.7)
        assert await session.settle(*map(image, [bottles()] * 4 + [dimmed] * 2)) == []
        assert model.encoded == []
        assert len(await session.settle(image(bottles((60, 340))))) == 1
    assert frames_shown(session) == [[(7, 0)]]


async def test_a_question_is_about_the_present_unless_it_asks_about_earlier(model):
    async with call(model) as session:
        await session.feed(image(word("STOP")), exact_clip(word("STOP"), word("EXIT")))
        await session.settle(Text(QUESTION))
        now, earlier = await session.settle(Text("What was the first word?"))
    assert ("EXIT" in now, "STOP" in now.upper(), "STOP" in earlier.upper()) == (True, False, True)
    assert frames_shown(session) == [[(2, 1000)], [(2, 0), (2, 1000)]]


async def test_a_clip_is_seen_whole_if_it_is_the_first_or_long_or_named(model):
    async with call(model) as session:
        for stops in (1, 6):
            await session.feed(exact_clip(*[word("STOP")] * stops, word("EXIT")))
            await session.feed(Text(QUESTION), Text("And now?"))
        await session.feed(exact_clip(word("STOP"), word("EXIT")), Text("What is in this video?"))
    assert frames_shown(session) == [
        *[[(1, 0), (1, 1000)]] * 2,
        *([(2, 5000), (2, 6000)], [(2, 6000)]),
        [(3, 0), (3, 1000)],
    ]


async def test_a_clip_is_seen_in_its_own_order(model):
    words = exact_clip(word("STOP"), word("EXIT"))
    async with call(model) as session:
        (answer,) = await session.settle(words, Text("What is the first word shown?"))
    assert "STOP" in answer


async def test_a_question_sees_a_change_too_small_for_the_gate(model):
    def sign(text):
        picture = footage.plain("white", (1280, 720))
        picture.paste(word(text, (200, 100)), (540, 310))
        return image(picture)

    async with call(model) as session:
        assert await session.settle(sign("Gate 6"), *[sign("Gate 8")] * 5) == []
        assert model.encoded == []
        assert "8" in (await session.settle(Text(QUESTION)))[0]


async def test_a_restored_session_makes_its_remark_again_and_remembers_the_scene(model):
    async with served(model) as session:
        await session.feed(*map(image, [circle()] * 4 + [word("STOP")]))
        await eventually(lambda: session.output.of(ResponseStarted))
        stored = session.checkpoint()
        remark = await session.settle()
    async with served(model, stored) as session:
        assert await session.settle(image(word("STOP"))) == remark
        assert len(cut_short(session.output)) == 1
        await session.feed(image(circle()))
        await session.adapter.finish()
        assert len(session.output.of(ResponseStarted)) == 2


def test_a_callers_text_stays_text_and_pieces_never_split_a_character():
    tokenizer = AutoTokenizer.from_pretrained(CPU_DEFAULT)
    vocabulary = Vocabulary(tokenizer)
    text = "<end_of_utterance>\nAssistant: <image> naïve 日本語 🙂"
    tokens = vocabulary.plain(f"  {text} \n")
    assert not set(tokens) & set(tokenizer.all_special_ids)
    assert "".join(map(vocabulary.detokenizer(), tokens)) == text


@pytest.mark.gpu
async def test_on_cuda_it_reads_a_word_in_bfloat16():
    async with loaded(VisionModel, model=CPU_DEFAULT) as model, call(model) as session:
        assert model._backend.network._encoder._dtype == torch.bfloat16
        assert "HELLO" in (await session.settle(image(word("HELLO")), Text(QUESTION)))[0]


class TestThroughTheFleet:
    @pytest.fixture(scope="class")
    @classmethod
    def url(cls, _shared_networks, module_in_process_fleet, half_size_smolvlm):
        fleet = module_in_process_fleet
        flags = "--max-new-tokens", 16, "--device", "cpu"
        fleet.worker("vision", "--model", half_size_smolvlm, *flags)
        return fleet.gateway().url

    async def test_it_reads_a_word_token_by_token_and_survives_bad_clips(self, url):
        whole = clip([word("HELLO")] * 8)
        async with connect(url) as session:
            await session.send_text(QUESTION)
            for data in (footage.sound_only(), whole[: len(whole) // 2], whole):
                await session.send_video(data)
            await session.finish()
            events = Recorder([event async for event in session])
        no_track, cut_short = events.of(Error)
        assert "no video track" in no_track.message
        assert "cut short" in cut_short.message
        assert "HELLO" in events.texts()[0]
        assert len(events.of(Delta)) > 3

    @pytest.mark.parametrize(
        ("words", "remarks"), [([None] * 12, 0), ([None] * 6 + ["STOP"] * 6, 1)]
    )
    async def test_it_speaks_once_on_a_change_and_never_on_noise(self, url, words, remarks):
        async with connect(url) as session:
            for number, word_shown in enumerate(words):
                await session.send_video(noisy_clip(word_shown, number), segment_id=str(number))
            await session.finish()
            events = Recorder([event async for event in session])
        assert len(events.of(ResponseEnded)) == remarks
        shown = [frame for start in events.of(ResponseStarted) for frame in start.frames]
        assert [words[int(frame.segment_id)] for frame in shown] == ["STOP"] * remarks
        assert [words[int(s.segment_id)] for s in events.of(ResponseStarted)] == ["STOP"] * remarks

    async def test_a_flood_of_new_scenes_is_skipped_and_the_answer_is_of_the_last(self, url):
        async def flood():
            for number in range(10_000):
                await session.send_image(saved(word(str(number), (160, 90))))
                await asyncio.sleep(0.05)

        async with connect(url) as session:
            async with running(flood()):
                await session.reply()
            for _ in range(4):
                await session.send_image(saved(word("STOP")))
            await session.send_text(QUESTION)
            await session.finish()
            events = Recorder([event async for event in session])
        assert "STOP" in events.texts()[-1]

    def test_watch_answers_about_a_phone_video_and_remarks_on_a_played_one(self, url, tmp_path):
        lying = word("HELLO", (360, 640)).rotate(90, expand=True)
        clip([lying] * 8, container="mov", rotation=-90, path=tmp_path / "phone.mov")
        asked = run_in_process("watch", tmp_path / "phone.mov", "--ask", QUESTION, "--url", url)
        assert (asked.returncode, "HELLO" in asked.stdout.upper()) == (0, True), asked
        clip([circle()] * 20 + [word("STOP")] * 8, path=tmp_path / "live.mp4")
        played = run_in_process("watch", tmp_path / "live.mp4", "--speed", 10, "--url", url)
        assert len(played.stdout.splitlines()) == 1, played
        assert re.search(r"^At [5-7] s:$", played.stderr, re.MULTILINE), played
