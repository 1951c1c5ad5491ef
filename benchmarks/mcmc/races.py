"""The samplers on the seven posteriors. Each runs in a new process, so that its first call is really its first."""

import importlib
import os
import time
import warnings
from typing import NamedTuple

import jax
import numpy as np
from scipy.stats import gmean

import densor as dn
from benchmarks.mcmc import posteriors, samplers
from benchmarks.measure import best_times, duration, header, in_new_process, row, verdict
from densor.mcmc.density import Density
from densor.mcmc.finish import Finisher
from densor.mcmc.space import as_values, make_space

RUNS, SECONDS = 5, 15  # after the first call: so many runs, or as many as start within that time


class Race(NamedTuple):
    first_call: float
    ess_per_second: float
    ess_per_gradient: float
    distance: float  # from the reference, in Monte Carlo errors
    r_hat: float


def race(sampler, name):
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", samplers.CHAINS)
    warnings.simplefilter("ignore", dn.DensorWarning)
    posterior = posteriors.POSTERIORS[name]
    if posterior.log_prob is posteriors.lotka_volterra:  # imports are not timed
        importlib.import_module("densor.ode" if sampler == "densor" else "diffrax")
    run, runs = getattr(samplers, sampler)(posterior, posteriors.load(posterior)), []
    while len(runs) <= RUNS and sum(each[0] for each in runs[1:]) < SECONDS:
        start = time.perf_counter()
        draws, steps = jax.block_until_ready(run(len(runs)))
        seconds, ess = time.perf_counter() - start, posteriors.least_ess(draws)
        runs.append((seconds, ess / seconds, ess / np.sum(steps), *posteriors.agreement(posterior, draws)))
    seconds, per_second, per_gradient, distance, r_hat = np.array(runs).T
    return Race(seconds[0], np.median(per_second[1:]), np.median(per_gradient), distance.max(), r_hat.max())


def _checked(name):
    ours = in_new_process(race, "densor", name)
    if not (ours.distance < 4 and ours.r_hat < 1.01):
        raise SystemExit(f"The draws of {name} are wrong, so their speed means nothing: {ours}")
    return ours


def _has_data():
    if "POSTERIORDB" not in os.environ:
        print("Skipped: set POSTERIORDB to the path of a checkout of posteriordb.")
    return "POSTERIORDB" in os.environ


def against_jax_samplers():
    if not _has_data():
        return
    header("posterior", "ESS a second", "BlackJAX", "NumPyro", "ratio", "first call", "the peers' best", "ratio")
    speeds, firsts = [], []
    for name in posteriors.POSTERIORS:
        ours, *peers = _checked(name), *(in_new_process(race, peer, name) for peer in ("blackjax", "numpyro"))
        first = min(peer.first_call for peer in peers)
        speeds.append(ours.ess_per_second / max(peer.ess_per_second for peer in peers))
        firsts.append(ours.first_call / first)
        rates = (f"{each.ess_per_second:,.0f}" for each in (ours, *peers))
        row(name, *rates, f"{speeds[-1]:.1f}", duration(ours.first_call), duration(first), f"{firsts[-1]:.2f}")
    print()
    header("over the seven", "ratio", "target")
    for label, value, least in (
        ("geometric mean", gmean(speeds), 5),
        ("median", np.median(speeds), 2),
        ("least", min(speeds), 1.2),
    ):
        row(f"ESS a second, {label}", f"{value:.1f}", verdict(value, at_least=least))
    row("first call, geometric mean", f"{gmean(firsts):.2f}", verdict(gmean(firsts), at_most=0.75))


def tracing_again():
    """What each call of `sample` pays to see its density's present data. Compiled code is reused, and is not timed."""
    posterior = posteriors.POSTERIORS["eight schools"]
    data = {"y": np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), "sigma": np.array([15.0, 10, 16, 11, 9, 11, 10, 18])}
    space = make_space("init", posterior.init, as_values("init", posterior.init), posterior.constraints)

    def trace():
        code, _ = Density(posterior.log_prob, space, (data,)).split()
        Finisher(space, None, transformed=False)
        return hash(code)

    (seconds,) = best_times([trace])
    header("posterior", "tracing in each call", "target, in ms")
    row("eight schools", duration(seconds), verdict(1000 * seconds, at_most=20))


def against_nutpie():
    if not _has_data():
        return
    header("posterior", "ESS per 1000 gradients", "nutpie", "ratio", "target")
    ratios = []
    for name in posteriors.POSTERIORS:
        ours, theirs = _checked(name).ess_per_gradient, in_new_process(race, "nutpie", name).ess_per_gradient
        ratios.append(ours / theirs)
        row(name, f"{1000 * ours:.0f}", f"{1000 * theirs:.0f}", f"{ratios[-1]:.2f}", "")
    row("geometric mean", "", "", f"{gmean(ratios):.2f}", verdict(gmean(ratios), at_least=0.9))
