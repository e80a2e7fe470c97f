"""Helios on tiny random weights, with diffusers' own pipelines as the oracle."""

import contextlib
import functools
import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub.utils import filter_repo_objects
from PIL import Image

from duplexfleet.errors import Code, FleetError, SetupError
from duplexfleet.video import VideoSetup
from duplexfleet_workers.models.common import hub
from duplexfleet_workers.models.video.helios.pipeline import HeliosVideoPipeline
from duplexfleet_workers.models.video.helios.pyramid import block_factor
from duplexfleet_workers.models.video.model import VideoModel
from duplexfleet_workers.models.video.settings import VideoSettings
from tests.support.offline import loaded
from tests.support.tiny_helios import VARIANTS, write_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:__array_wrap__")  # From diffusers' schedulers.

# Of `opened(helios("base"), PICTURE, width=32, height=32)`, after its first chunk.
SAMPLE = Path(__file__).parents[2] / "samples" / "helios-v1.safetensors"

FIRST, SECOND = "a red fox  runs &amp; jumps\n", "waves break on a dark shore at night"
PICTURE = Image.fromarray(np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8))
STEPS = "pyramid_num_inference_steps_list"
SMALL = {"width": 32, "height": 32}


@pytest.fixture(scope="module")
def helios(tmp_path_factory):
    @functools.cache
    def load(variant, device="cpu", dtype="auto"):
        folder = write_checkpoint(tmp_path_factory.mktemp(variant), variant)
        return HeliosVideoPipeline(VideoSettings(model=folder, device=device, dtype=dtype))

    return load


def setup_of(options=None, **fields):
    return VideoSetup(options_json=json.dumps(options or {}).encode(), **fields)


def opened(pipeline, picture=None, options=None, **fields):
    usual = {"prompt": FIRST, "width": 64, "height": 64, "seed": 7, "steps": 3}
    usual["guidance_scale"] = pipeline.defaults.guidance_scale
    return pipeline.open(pipeline.complete(setup_of(options, **usual | fields)), picture)


def steered(pipeline, prompt):
    return {"prompt": pipeline.handlers["prompt"].prepare(prompt).embeds}


def finish(steps):
    while True:
        try:
            next(steps)
        except StopIteration as stop:
            return stop.value


def chunk(clip, conditions=None):
    return finish(clip.generate(conditions or {}))


def levels_apart(ours, theirs):
    return np.abs(ours.astype(np.float32) - theirs)


# Against diffusers.


def singular_cholesky(matrix):
    """With the usual gamma the last pivot is zero, and torch may find it just below."""
    factor = torch.linalg.cholesky_ex(matrix).L
    factor[-1, -1] = 0
    return factor


def from_diffusers(folder, monkeypatch, chunks, first_chunk_steps, **arguments):
    """Levels of 0 to 255, unrounded. The prompt changes after the first chunk."""
    oracle = diffusers.DiffusionPipeline.from_pretrained(folder)
    oracle.set_progress_bar_config(disable=True)
    no_repairs = SimpleNamespace(fix_text=str)  # It needs ftfy, which it does not depend on.
    monkeypatch.setattr(sys.modules[type(oracle).__module__], "ftfy", no_repairs, raising=False)
    monkeypatch.setattr(torch.linalg, "cholesky", singular_cholesky)
    with torch.no_grad():
        second, _ = oracle.encode_prompt(SECOND, None, False, max_sequence_length=512)
    changes = iter([{}] * (first_chunk_steps - 1) + [{"prompt_embeds": second}])
    video = oracle(
        FIRST,
        num_frames=33 * chunks,
        callback_on_step_end=lambda *_: next(changes, {}),
        **arguments,
    )
    return video.frames[0] * 255


NOISE = {"image_noise_sigma_max": 0.4, "video_noise_sigma_min": 0.5, "video_noise_sigma_max": 0.9}
CLEAN = {"add_noise_to_image_latents": False}
SKIP = {"is_skip_first_chunk": True}


@pytest.mark.parametrize(
    ("variant", "picture", "size", "options", "first_chunk_steps"),
    [
        ("base", None, (48, 16), {}, 3),
        ("base", PICTURE, (32, 48), NOISE | SKIP, 3),
        # In diffusers CFG-Zero* fails where the coarsest stage is one patch wide, as at 64 pixels.
        ("mid", None, (128, 64), {STEPS: [4, 1, 2]}, 7),
        ("mid", PICTURE, (128, 64), {STEPS: [2, 2, 1], "use_zero_init": False} | CLEAN, 5),
        ("distilled", None, (64, 64), {STEPS: [2, 1, 2], "is_amplify_first_chunk": True}, 10),
        ("distilled", PICTURE, (64, 64), {STEPS: [2, 2, 2], "is_amplify_first_chunk": False}, 6),
    ],
    ids=[f"{variant}-{start}" for variant in VARIANTS for start in ("text", "picture")],
)
def test_frames_equal_diffusers_across_a_prompt_change(
    helios, monkeypatch, variant, picture, size, options, first_chunk_steps
):
    pipeline, seed = helios(variant), 2**63 - 1
    shared = {"width": size[0], "height": size[1], "negative_prompt": "blurred"}
    shared["guidance_scale"] = pipeline.defaults.guidance_scale
    clip = opened(pipeline, picture, options, seed=seed, **shared)
    second = steered(pipeline, SECOND)
    # A fourth chunk is the first whose history is full. The smallest size can afford it.
    chunks = 4 if variant == "base" else 3
    ours = np.concatenate([chunk(clip)] + [chunk(clip, second) for _ in range(chunks - 1)])

    arguments = options | shared | ({"num_inference_steps": 3} if variant == "base" else {})
    arguments |= {"image": picture, "generator": torch.Generator().manual_seed(seed)}
    theirs = from_diffusers(pipeline.id, monkeypatch, chunks, first_chunk_steps, **arguments)

    assert ours.dtype == np.uint8
    assert ours.shape == (chunks * pipeline.chunk_frames, size[1], size[0], 3)
    assert len(theirs) > len(ours) - 4  # It cuts the whole video to a multiple of 4, plus 1.
    assert levels_apart(ours[: len(theirs)], theirs).max() < 0.6  # 0.5 is our rounding.


@pytest.mark.parametrize("variant", ["base", "distilled"])
def test_the_tiny_weights_react_to_prompt_picture_and_history(helios, variant):
    pipeline = helios(variant)
    size = {"width": pipeline.size_step_px, "height": pipeline.size_step_px}
    clip = opened(pipeline, PICTURE, **size)
    start = clip.checkpoint()
    usual = chunk(clip)

    def without(name):
        stored = safetensors.torch.load(start)
        clip.restore(safetensors.torch.save(stored | {name: torch.zeros_like(stored[name])}))
        return chunk(clip)

    changed = [without("anchor"), without("history")]
    clip.restore(start)
    changed.append(chunk(clip, steered(pipeline, SECOND)))
    changed.append(chunk(opened(pipeline, PICTURE.rotate(180), **size)))
    assert min(levels_apart(frames, usual).mean() for frames in changed) > 1


@pytest.mark.parametrize("gamma", [1 / 3, 0.25])
def test_block_noise_has_its_covariance_even_where_that_is_singular(gamma):
    factor = block_factor(gamma)
    torch.testing.assert_close(factor @ factor.T, (1 + gamma) * torch.eye(4) - gamma)


def test_a_prompt_is_tidied_cut_short_and_not_padded(helios):
    def rows(prompt):
        return steered(helios("base"), prompt)["prompt"]

    assert np.array_equal(rows("\u201cit\u2019s\u201d\uff0c  a"), rows('"it\'s", a'))
    assert [len(rows(prompt)) for prompt in ("", "fox", "fox " * 500)] == [1, 5, 512]


# Sharing a thread.


def test_interleaved_clips_equal_each_alone(helios):
    def clips():
        return [
            opened(helios("base"), seed=n, steps=2 + n, prompt="ab"[n], **SMALL) for n in (0, 1)
        ]

    alone = [[chunk(clip), chunk(clip)] for clip in clips()]

    def two_chunks(clip, made):
        for _ in range(2):
            made.append((yield from clip.generate({})))

    together = [[], []]
    running = [two_chunks(*each) for each in zip(clips(), together, strict=True)]
    while running := [steps for steps in running if next(steps, "done") is None]:
        assert torch.is_grad_enabled()
        assert not torch.is_inference_mode_enabled()
    assert np.array_equal(together, alone)


def test_a_clip_yields_after_each_pass_and_before_it_decodes(helios):
    steps = opened(helios("base"), steps=3, guidance_scale=5.0, **SMALL).generate({})
    assert len(list(steps)) == 3 * 2 + 1


def test_an_abandoned_chunk_leaves_no_trace(helios):
    clip = opened(helios("distilled"))
    before = clip.checkpoint()
    steps = clip.generate({})
    next(steps)
    steps.close()
    assert clip.checkpoint() == before


# Checkpoints.


@pytest.mark.parametrize(
    ("variant", "dtype", "picture", "fields"),
    [
        ("base", "float32", PICTURE, SMALL | {"options": SKIP}),
        ("base", "bfloat16", None, SMALL),
        ("distilled", "float32", PICTURE, {"steps": 1}),
    ],
    ids=["from a picture", "in half precision", "pyramid"],
)
def test_a_clip_restored_at_every_boundary_goes_on_bit_for_bit(
    helios, variant, dtype, picture, fields
):
    pipeline = helios(variant, dtype=dtype)
    clip = opened(pipeline, picture, **fields)
    size_bytes = len(clip.checkpoint())
    for _ in range(3):
        successor = opened(pipeline, **fields)
        successor.restore(clip.checkpoint())
        assert np.array_equal(chunk(successor), chunk(clip))
        assert successor.checkpoint() == clip.checkpoint()
        assert len(clip.checkpoint()) == size_bytes


def test_a_stored_checkpoint_is_restored(helios):
    live, restored = opened(helios("base"), PICTURE, **SMALL), opened(helios("base"), **SMALL)
    chunk(live)
    restored.restore(SAMPLE.read_bytes())
    assert levels_apart(chunk(restored), chunk(live)).max() <= 1  # Processors round differently.


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"version": torch.tensor(2)}, "version 2"),
        ({"history": torch.zeros(1, 4, 19, 2, 2)}, "another size"),
        ({"random_state": torch.zeros(3, dtype=torch.uint8)}, "damaged"),
        (None, "damaged"),
    ],
)
def test_a_checkpoint_that_cannot_be_used_is_refused(helios, changes, problem):
    stored = safetensors.torch.load_file(SAMPLE)
    data = safetensors.torch.save(stored | changes) if changes else SAMPLE.read_bytes()[:-1]
    with pytest.raises(FleetError, match=problem) as caught:
        opened(helios("base"), **SMALL).restore(data)
    assert caught.value.code == Code.MODEL_ERROR


# Settings.


@pytest.mark.parametrize(
    ("variant", "expected"),
    [("base", (50, 24, 5.0, 16)), ("mid", (20, 24, 5.0, 64)), ("distilled", (1, 16, 1.0, 64))],
)
def test_defaults_fit_the_checkpoint(helios, variant, expected):
    pipeline = helios(variant)
    steps = pipeline.complete(VideoSetup()).steps
    defaults = pipeline.defaults
    assert (steps, defaults.fps, defaults.guidance_scale, pipeline.size_step_px) == expected
    assert (STEPS in pipeline.honours) == (variant != "base")
    assert ("is_amplify_first_chunk" in pipeline.honours) == (variant == "distilled")


def test_the_default_steps_keep_within_the_limit(helios):
    settings = VideoSettings(model=helios("base").id, device="cpu", max_steps=4)
    assert HeliosVideoPipeline(settings).defaults.steps == 4


def test_steps_are_those_of_the_largest_stage(helios):
    agreeing = {"is_enable_stage2": True, "pyramid_num_stages": 3, "zero_steps": None}
    setup = setup_of(agreeing | {STEPS: [1, 900, 2]}, steps=1)
    assert helios("mid").complete(setup).steps == 900


@pytest.mark.parametrize(
    ("variant", "name", "value"),
    [
        ("base", "is_enable_stage2", True),
        ("base", "image_noise_sigma_min", 0.5),
        ("base", "video_noise_sigma_max", 1.5),
        ("base", "image", "picture.png"),
        ("mid", "is_enable_stage2", False),
        ("mid", "pyramid_num_stages", 2),
        ("mid", "zero_steps", -1),
        ("mid", STEPS, []),
        ("mid", STEPS, [2, 2, 2, 2]),
        ("mid", STEPS, [2, 0, 2]),
        ("mid", STEPS, 2),
        ("distilled", "is_amplify_first_chunk", "yes"),
    ],
)
def test_a_bad_option_is_named(helios, variant, name, value):
    with pytest.raises(FleetError) as caught:
        helios(variant).complete(setup_of({name: value}))
    assert (caught.value.code, caught.value.field) == (Code.INVALID_EVENT, f"extra_params.{name}")


# Warming up.


class Compiler:
    """A backend of `torch.compile` that runs the traced graph, and saves building its kernels."""

    def __init__(self, monkeypatch, spoil=lambda output: output):
        self.graphs = self.runs = 0
        self._spoil = spoil
        torch.compiler.reset()
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=self.build))

    def build(self, graph, _):
        self.graphs += 1

        def run(*inputs):
            self.runs += 1
            return [self._spoil(output) for output in graph(*inputs)]

        return run


@contextlib.asynccontextmanager
async def warmed(pipeline, side_px, **settings):
    """A worker's model with the same checkpoint as `pipeline`, and a smaller default size."""
    async with loaded(VideoModel, model=pipeline.id, **{"device": "cpu"} | settings) as model:
        model._pipeline.defaults = pipeline.defaults.but(width=side_px, height=side_px)
        await model.warm_up()
        yield model


async def test_the_default_size_is_compiled_at_the_start_and_no_other_ever(helios, monkeypatch):
    compiler, eager = Compiler(monkeypatch), helios("distilled")
    async with warmed(eager, 128, compile_blocks="on") as model:
        assert (compiler.graphs, list(model.failed_self_checks)) == (3, [])
        for side_px, passes in ((128, 6), (64, 0)):
            compiler.runs, fields = 0, {"width": side_px, "height": side_px, "steps": 1}
            frames = chunk(opened(model._pipeline, **fields))
            assert (compiler.graphs, compiler.runs) == (3, passes)
            assert levels_apart(frames, chunk(opened(eager, **fields))).max() <= 1


@pytest.mark.parametrize(
    "spoil",
    [lambda output: output.flip(1), lambda output: output * torch.nan, lambda _: 1 / 0],
    ids=["wrong", "not a number", "raises"],
)
async def test_blocks_that_fail_their_check_are_reported_and_not_used(helios, monkeypatch, spoil):
    compiler = Compiler(monkeypatch, spoil)
    async with warmed(helios("base"), 32, compile_blocks="on") as model:
        assert list(model.failed_self_checks) == ["compiled Helios blocks"]
        frames = chunk(opened(model._pipeline, **SMALL))
    assert compiler.runs == 1
    assert np.array_equal(frames, chunk(opened(helios("base"), **SMALL)))


@pytest.mark.parametrize("settings", [{}, {"compile_blocks": "on", "max_pixels": 64 * 64}])
async def test_nothing_is_compiled_on_a_cpu_or_for_a_size_over_the_limit(
    helios, monkeypatch, settings
):
    compiler = Compiler(monkeypatch)
    async with warmed(helios("base"), 128, **settings):
        assert compiler.graphs == 0


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
async def test_on_a_gpu_the_compiled_blocks_pass_their_check(helios, dtype):
    async with warmed(helios("distilled"), 128, device="cuda", dtype=dtype) as model:
        assert model._checks.passed == ["compiled Helios blocks"]


# Loading.


def refusal(folder):
    with pytest.raises(SetupError) as caught:
        HeliosVideoPipeline(VideoSettings(model=str(folder), device="cpu"))
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("index", "problem"),
    [
        (None, "has no model_index.json"),
        ("[", "cannot read"),
        ('{"_class_name": "WanPipeline"}', "is a WanPipeline"),
        ('{"_class_name": "HeliosPipeline", "scheduler": ["mine", "Own"]}', "HeliosScheduler"),
    ],
)
def test_what_is_no_helios_is_refused_before_any_download(tmp_path, monkeypatch, index, problem):
    monkeypatch.delattr(hub, "download")
    if index:
        (tmp_path / "model_index.json").write_text(index)
    assert problem in refusal(tmp_path)


@pytest.mark.parametrize("part", ["text_encoder", "transformer"])
@pytest.mark.parametrize("fault", ["pickled", "incomplete", "cut short"])
def test_weights_must_be_whole_safetensors(helios, tmp_path, part, fault):
    shutil.copytree(helios("base").id, tmp_path, dirs_exist_ok=True)
    [path] = (tmp_path / part).glob("*.safetensors")
    weights = safetensors.torch.load(path.read_bytes())
    if fault == "pickled":
        path.unlink()
        stem = "pytorch_model" if part == "text_encoder" else path.stem
        torch.save(weights, path.with_name(f"{stem}.bin"))
    elif fault == "incomplete":
        del weights[min(weights)]
        safetensors.torch.save_file(weights, path)
    else:
        path.write_bytes(path.read_bytes()[:-1])
    assert "cannot load" in refusal(tmp_path)


def test_only_what_is_needed_is_downloaded(helios, monkeypatch):
    folder, fetched = Path(helios("base").id), []
    needed = [str(path.relative_to(folder)) for path in folder.rglob("*.*")]
    spare = ["transformer_ode/weights.safetensors", "vae/weights.bin", "transformer/code.py"]

    def snapshot(name, revision, allow_patterns):
        fetched.extend(filter_repo_objects(needed + spare, allow_patterns=allow_patterns))
        return folder

    monkeypatch.setattr(hub, "hf_hub_download", lambda name, file, revision: folder / file)
    monkeypatch.setattr(hub, "snapshot_download", snapshot)
    assert HeliosVideoPipeline(VideoSettings(device="cpu")).id == "BestWishYsh/Helios-Distilled"
    assert fetched == needed


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_clip_moves_between_a_gpu_and_a_cpu(helios, variant):
    on_gpu, on_cpu = opened(helios(variant, "cuda", "float32"), PICTURE), opened(helios(variant))
    chunk(on_gpu)
    on_cpu.restore(on_gpu.checkpoint())
    in_half = opened(helios(variant, "cuda"))
    in_half.restore(on_gpu.checkpoint())
    expected = chunk(on_cpu)
    assert levels_apart(chunk(on_gpu), expected).mean() < 1
    assert levels_apart(chunk(in_half), expected).mean() < 10
