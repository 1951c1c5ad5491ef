"""Chains that dispersal has thrown into a mode of no weight. Midway through the warm-up they rejoin the best chain."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from densor.mcmc.chain import Chain

_MARGIN = 12  # nats, and one more for each dimension, since the estimates are rough


def _log_mass(chain: Chain) -> np.ndarray:
    """Density times volume near the chain, with the volume from its metric, and from that and its step size.

    The second is small for a chain that is stuck on a spike, whose metric has learnt nothing.
    """
    log_probs = np.concatenate([rows.stat("log_prob") for rows in chain.window])
    metric = chain.metric
    log_volume = np.sum(np.log(metric.scale), dtype=float) + np.sum(np.log1p(metric.stretch), dtype=float)
    log_mass = np.median(log_probs) + log_volume
    return np.array([log_mass, log_mass + len(metric.scale) * float(chain.tuning.log_average)])


def gathered(chains: Sequence[Chain]) -> list[Chain]:
    """A restarted chain keeps its own random numbers, so it soon forgets the one that it joined."""
    masses = np.array([_log_mass(chain) for chain in chains])
    best = int(np.argmax(masses[:, 1]))
    astray = (masses[best] - masses > _MARGIN + len(chains[0].metric.scale)).all(1)
    return [
        dataclasses.replace(chains[best], index=chain.index, block=chain.block, restarted=True) if lost else chain
        for chain, lost in zip(chains, astray, strict=True)
    ]
