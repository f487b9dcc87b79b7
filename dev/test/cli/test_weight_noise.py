"""Master weights are rounded to BF16 with llm.c's noise. Its d12 run in BF16 cannot be matched with any other."""

import struct
from itertools import islice

import numpy as np
import pytest
from harness import TINY, TINY_DATA, on_gpu, read_model, train

# Most tensors here end part of the way through a run of 512.
L, C, T, STEPS = 2, 24, 16, 3
RUN = f"-e gpt2:l{L},c{C},h3,t{T},v257 {TINY_DATA} -b 2 -t {T} -x {STEPS} -l 0.003 -v 0 -m 1 -s 0"


def generator_states():
    state = 13371337
    while True:
        state ^= state >> 12
        state ^= state << 25 & (2**64 - 1)
        state ^= state >> 27
        yield state


def squirrel_noise(positions, seed):
    x = positions.astype(np.uint32)
    for times, plus, fold in [
        (0xD2A80A3F, seed, 9),
        (1, 0xA884F197, 11),
        (0x6C736F4B, 0, 13),
        (1, 0xB79F3ABB, 15),
        (0x1B56C4F5, 0, 17),
    ]:
        x = x * np.uint32(times) + np.uint32(plus)
        x ^= x >> fold
    return x


def rounded_as_by_llmc(path):
    """The bits of the weights in an FP32 model file, after the rounding of the last step."""
    words, masters = read_model(path)
    in_layer = [C, C, 3 * C * C, 3 * C, C * C, C, C, C, 4 * C * C, 4 * C, 4 * C * C, C]
    tensors = [(1, words[7] * C), (1, T * C), *((L, size) for size in in_layer), (1, C), (1, C)]
    states = islice(generator_states(), 17 * STEPS - 16, 17 * STEPS)
    noise = []
    for (layers, size), state in zip(tensors, states, strict=True):
        j, seed = np.arange(size), state * 0x2545F4914F6CDD1D % 2**64 >> 32
        noise += [squirrel_noise(j % 512 + 198491317 * (j // 512 * 512 + layer), seed) for layer in range(layers)]
    bits = masters.view("<u4")
    return (bits >> 16) + (bits & 0xFFFF > np.concatenate(noise) & 0xFFFF)


def test_the_generator_here_arrives_where_llmcs_did():
    (saved,) = struct.unpack_from("<Q", (TINY / "llmc_run/state_00000015_00000.bin").read_bytes(), 80)
    draws = 15 * (2 + 16)  # that run has two micro-batches in a step
    assert next(islice(generator_states(), draws - 1, None)) == saved


@pytest.mark.parametrize("flags", ["", "--optimizer muon", "-d 64"])
@pytest.mark.parametrize("build", ["cpu-bf16", "emulated-bf16", on_gpu("cuda-bf16")])
def test_the_weights_are_the_masters_rounded_as_by_llmc(build, flags):
    train(f"{RUN} {flags} -o masters --save-precision fp32", build)
    train(f"{RUN} {flags} -o weights", build)
    name = f"model_{STEPS:08}.bin"
    assert np.mean(read_model(f"masters/{name}")[1].view("<u4") & 0xFFFF != 0) > 0.5
    np.testing.assert_array_equal(
        read_model(f"weights/{name}")[1].view("<u4") >> 16, rounded_as_by_llmc(f"masters/{name}")
    )
