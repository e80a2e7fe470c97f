"""Run as `interpret` or `compile`, with Triton on the path: the attention kernel without a GPU.

Triton decides at import whether it interprets, so each of these needs a process of its own.
"""

import itertools
import sys

import torch
import triton
from torch.nn.functional import scaled_dot_product_attention
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import mangle_type

from duplexfleet_workers.models.common.attention import kernel
from duplexfleet_workers.models.common.attention.cache import LayerCache, quantize
from duplexfleet_workers.models.lockstep.engine.loading import CacheOptions, load_engine
from tests.support.moshi_calls import CPU, NO_PROMPT, assert_same, begin, new_prompt, noise


def cache_of(keys, values, is_int8):
    if not is_int8:
        return LayerCache(keys, values)
    (keys, key_scales), (values, value_scales) = quantize(keys), quantize(values)
    return LayerCache(keys, values, key_scales, value_scales)


def equals_sdpa_on_ragged_and_paused_rows(heads, kv_heads, channels, is_int8, max_splits):
    kernel._MAX_SPLITS = max_splits
    lengths, slots = [300, 0, 1, 129], [2, 3, 0, 1]
    keys, values = torch.randn(2, 4, kv_heads, 301, channels)
    for slot, length in zip(slots, lengths, strict=True):
        keys[slot, :, length:] = values[slot, :, length:] = torch.nan  # These must not be read.
    cache, query = cache_of(keys, values, is_int8), torch.randn(4, heads, channels)
    actual = kernel.attend_with_kernel(
        query, cache, torch.tensor(lengths), slots=torch.tensor(slots), scale=0.2
    )
    for row, (slot, length) in enumerate(zip(slots, lengths, strict=True)):
        filled = cache.read(slice(slot, slot + 1), length, torch.float32)
        own = query[None, row, :, None]
        expected = scaled_dot_product_attention(own, *filled, scale=0.2, enable_gqa=True)
        torch.testing.assert_close(actual[row], expected[0, :, 0], atol=1e-5, rtol=0)


def gives_the_same_calls_over_a_wrap(keep_persona, kv_format):
    def run(attend):
        cache = CacheOptions(kv_format, context=32)
        engine = load_engine("random-tiny", CPU, torch.float32, 2, keep_persona, cache)
        temporal = engine._network.temporal
        temporal.attend = attend or temporal.attend
        begin(engine, 0, NO_PROMPT)
        begin(engine, 1, new_prompt(voice_positions=6))
        rows_by_tick = itertools.cycle([(0, 1), (1,)])
        return [engine.tick(dict.fromkeys(next(rows_by_tick), frame))[1] for frame in noise(12)]

    assert_same(run(kernel.attend_with_kernel), run(None))


def interpret():
    torch.manual_seed(0)
    for case in [(2, 2, 128, True, 16), (6, 2, 80, False, 16), (4, 1, 8, True, 1)]:
        equals_sdpa_on_ragged_and_paused_rows(*case)
    gives_the_same_calls_over_a_wrap(keep_persona=True, kv_format="int8")
    gives_the_same_calls_over_a_wrap(keep_persona=False, kv_format="exact")


class Compiler:
    """Stands in for a kernel, and compiles it for the arguments that it would be launched with."""

    def __init__(self, function, capability, shared_bytes):
        self._function, self._shared_bytes = function, shared_bytes
        self._target = GPUTarget("cuda", capability, 32)

    def __getitem__(self, grid):
        return self._compile

    def _compile(self, *args, **named):
        parameters = self._function.params
        given = dict(zip(self._function.arg_names, args, strict=False)) | named
        fixed = {
            p.name: given[p.name] for p in parameters if p.is_constexpr or given[p.name] is None
        }
        signature = {n: "constexpr" if n in fixed else mangle_type(v) for n, v in given.items()}
        # Triton pipelines its loads only where it knows that they are aligned.
        aligned = {
            (p.num,): [["tt.divisibility", 16]]
            for p in parameters
            if p.name not in fixed and (torch.is_tensor(v := given[p.name]) or v % 16 == 0)
        }
        source = triton.compiler.ASTSource(self._function, signature, fixed, aligned)
        compiled = triton.compile(source, target=self._target)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= self._shared_bytes
        print(compiled.name, self._target.arch, compiled.metadata.shared)


def compile_for_gpus():
    from duplexfleet_workers.models.common.attention.cache import PrefixQuery

    functions = kernel.attend_in_parts, kernel.merge_parts
    for capability in (80, 90):
        # This much shared memory is what the smallest GPUs of these generations give a program.
        kernel.attend_in_parts, kernel.merge_parts = (
            Compiler(function, capability, 99 * 1024) for function in functions
        )
        query, lengths = torch.zeros(2, 32, 128, dtype=torch.bfloat16), torch.tensor([1, 1])
        lockstep = cache_of(*torch.zeros(2, 2, 32, 301, 128), is_int8=True)
        kernel.attend_with_kernel(query, lockstep, lengths, prefix=PrefixQuery(query, lengths))
        grouped = LayerCache(*torch.zeros(2, 2, 8, 64, 128, dtype=torch.bfloat16))
        kernel.attend_with_kernel(query, grouped, lengths, slots=lengths)


if __name__ == "__main__":
    {"interpret": interpret, "compile": compile_for_gpus}[sys.argv[1]]()
