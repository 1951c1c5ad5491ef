"""A chain's random numbers, made on the host in blocks. A draw's depend on the key, the chain and its number alone.

NumPy makes them several times faster than XLA does on a CPU, and there is nothing to compile.
"""

from typing import Any, NamedTuple

import numpy as np

from densor.mcmc.dynamics import SEED_WORDS


class Noise(NamedTuple):
    momenta: Any
    seeds: Any


def block_length(size: int) -> int:
    """Draws in a block, which is also the most that one compiled call makes."""
    return int(np.clip((1 << 16) // size, 4, 512))


def generator(words: np.ndarray, chain: int, stream: int) -> np.random.Generator:
    """Stream 0 disperses the start, and block n has stream n + 1."""
    return np.random.Generator(np.random.SFC64(np.random.SeedSequence(words.tolist(), spawn_key=(chain, stream))))


def block(words: np.ndarray, chain: int, index: int, size: int, dtype: Any) -> Noise:
    random, length = generator(words, chain, index + 1), block_length(size)
    return Noise(
        random.standard_normal((length, size), dtype),
        random.integers(2**32, size=(length, SEED_WORDS), dtype=np.uint32),
    )
