"""Seven posteriors from posteriordb (Magnusson, Bürkner, Vehtari and contributors), with their reference moments.

The data and the reference draws are read from the checkout that `POSTERIORDB` names.
"""

import json
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import beta, cauchy, norm

import densor as dn
from densor.mcmc import interval, ordered, positive, positive_ordered, simplex


class Posterior(NamedTuple):
    data: str
    reference: str | None
    log_prob: Callable[..., Any]
    init: dict
    constraints: dict
    derived: Callable[[dict], dict] = dict  # the draws under the reference's names


def eight_schools(p, data):
    prior = norm.logpdf(p["z"]).sum() + norm.logpdf(p["mu"], 0, 5) + cauchy.logpdf(p["tau"], 0, 5)
    return prior + norm.logpdf(data["y"], p["mu"] + p["tau"] * p["z"], data["sigma"]).sum()


def radon(p, data):
    prior = norm.logpdf(p["alpha"], p["mu_alpha"], p["sigma_alpha"]).sum()
    prior += norm.logpdf(p["beta"], 0, 10) + norm.logpdf(p["mu_alpha"], 0, 10)
    prior += norm.logpdf(p["sigma_alpha"]) + norm.logpdf(p["sigma_y"])
    mean = p["alpha"][data["county_idx"] - 1] + p["beta"] * data["floor_measure"]
    return prior + norm.logpdf(data["log_radon"], mean, p["sigma_y"]).sum()


def mixture(p, data):
    prior = norm.logpdf(p["mu"], 0, 2).sum() + norm.logpdf(p["sigma"], 0, 2).sum() + beta.logpdf(p["theta"], 5, 5)
    first = jnp.log(p["theta"]) + norm.logpdf(data["y"], p["mu"][0], p["sigma"][0])
    second = jnp.log1p(-p["theta"]) + norm.logpdf(data["y"], p["mu"][1], p["sigma"][1])
    return prior + jnp.logaddexp(first, second).sum()


def hidden_markov(p, data):
    transitions = jnp.log(jnp.stack([p["theta1"], p["theta2"]]))
    emissions = norm.logpdf(data["y"][:, None], p["mu"])

    def forward(before, emitted):
        return jax.nn.logsumexp(before[:, None] + transitions, 0) + emitted, None

    last, _ = jax.lax.scan(forward, emissions[0], emissions[1:])
    return norm.logpdf(p["mu"], np.array([3.0, 10.0])).sum() + jax.nn.logsumexp(last)


def predation(t, z, theta):
    return jnp.stack([(theta[0] - theta[1] * z[1]) * z[0], (theta[3] * z[0] - theta[2]) * z[1]])


TOLERANCE, MOST_STEPS = 1e-6, 1000


def solve_by_densor(z, ts, theta):
    options = {"rtol": TOLERANCE, "atol": TOLERANCE, "max_steps": MOST_STEPS, "throw": False}
    return dn.ode.solve(predation, z, 0.0, ts[-1], theta, saveat=ts, **options).ys


def lotka_volterra(p, data, solve=solve_by_densor):
    def log_normal(x, mean, sd):
        return (norm.logpdf(jnp.log(x), mean, sd) - jnp.log(x)).sum()

    prior = norm.logpdf(p["theta"], np.array([1, 0.05, 1, 0.05]), np.array([0.5, 0.05, 0.5, 0.05])).sum()
    prior += log_normal(p["z_init"], np.log(10), 1) + log_normal(p["sigma"], -1, 1)
    z = solve(p["z_init"], data["ts"].astype(float), p["theta"])
    first = log_normal(data["y_init"], jnp.log(p["z_init"]), p["sigma"])
    return prior + first + log_normal(data["y"], jnp.log(z), p["sigma"])


def earnings(p, data):
    return norm.logpdf(data["earn"], p["beta"][0] + p["beta"][1] * data["height"], p["sigma"]).sum()


def kilpisjarvi(p, data):
    prior = norm.logpdf(p["alpha"], data["pmualpha"], data["psalpha"])
    prior += norm.logpdf(p["beta"], data["pmubeta"], data["psbeta"])
    return prior + norm.logpdf(data["y"], p["alpha"] + p["beta"] * data["x"], p["sigma"]).sum()


HALVES, ONES = np.full(2, 0.5), np.ones(2)
POSTERIORS = {
    "eight schools": Posterior(
        "eight_schools",
        "eight_schools_noncentered",
        eight_schools,
        {"z": np.zeros(8), "mu": 0.0, "tau": 1.0},
        {"tau": positive},
        lambda p: {**p, "theta": p["mu"][..., None] + p["tau"][..., None] * p["z"]},
    ),
    "radon": Posterior(
        "radon_mn",
        None,
        radon,
        {"alpha": np.zeros(85), "beta": 0.0, "mu_alpha": 0.0, "sigma_alpha": 1.0, "sigma_y": 1.0},
        {"sigma_alpha": positive, "sigma_y": positive},
    ),
    "mixture": Posterior(
        "low_dim_gauss_mix",
        "low_dim_gauss_mix",
        mixture,
        {"mu": np.array([-1.0, 1.0]), "sigma": ONES, "theta": 0.5},
        {"mu": ordered, "sigma": positive, "theta": interval(0, 1)},
    ),
    "hidden Markov": Posterior(
        "hmm_example",
        "hmm_example",
        hidden_markov,
        {"theta1": HALVES, "theta2": HALVES, "mu": np.array([3.0, 10.0])},
        {"theta1": simplex, "theta2": simplex, "mu": positive_ordered},
    ),
    "Lotka-Volterra": Posterior(
        "hudson_lynx_hare",
        "lotka_volterra",
        lotka_volterra,
        {"theta": np.array([0.5, 0.03, 0.8, 0.03]), "z_init": np.array([30.0, 4.0]), "sigma": HALVES},
        {"theta": positive, "z_init": positive, "sigma": positive},
    ),
    "earnings": Posterior(
        "earnings", "earn_height", earnings, {"beta": np.zeros(2), "sigma": 1.0}, {"sigma": positive}
    ),
    "kilpisjarvi": Posterior(
        "kilpisjarvi_mod", "kilpisjarvi", kilpisjarvi, {"alpha": 0.0, "beta": 0.0, "sigma": 1.0}, {"sigma": positive}
    ),
}

# posteriordb has no draws for radon. These are from integrating its linear part exactly and its two scales on a grid.
RADON = {
    "alpha[1]": (1.22573, 0.24468),
    "beta": (-0.66285, 0.06793),
    "mu_alpha": (1.49234, 0.05059),
    "sigma_alpha": (0.32120, 0.04473),
    "sigma_y": (0.72678, 0.01771),
}


def _read(folder, name):
    path = Path(os.environ["POSTERIORDB"], "posterior_database", folder, f"{name}.json.zip")
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(f"{name}.json"))


def load(posterior):
    data = {name: np.array(value) for name, value in _read("data/data", posterior.data).items()}
    return {name: x if name == "county_idx" else x.astype(float) for name, x in data.items()}


def _moments(x):
    return np.array([x.mean(), x.std(ddof=1)]), np.array([dn.mcmc.mcse_mean(x), dn.mcmc.mcse_sd(x)])


def reference(posterior):
    """For each quantity its mean and sd, and their Monte Carlo errors."""
    if posterior.reference is None:
        return {name: (np.array(moments), np.zeros(2)) for name, moments in RADON.items()}
    chains = _read("reference_posteriors/draws/draws", f"{posterior.data}-{posterior.reference}")
    return {name: _moments(np.array([chain[name] for chain in chains])) for name in chains[0]}


def agreement(posterior, draws):
    """The farthest that a mean or sd lies from the reference, in Monte Carlo errors, and the greatest R-hat."""
    derived, distances = posterior.derived(draws), []
    for name, (expected, its_error) in reference(posterior).items():
        leaf, _, index = name.rstrip("]").partition("[")
        found, error = _moments(np.asarray(derived[leaf])[..., int(index) - 1] if index else np.asarray(derived[leaf]))
        distances.append(np.abs(found - expected) / np.hypot(error, its_error))
    return np.max(distances), np.max([dn.mcmc.r_hat(x).max() for x in draws.values()])


def least_ess(draws):
    return np.min([dn.mcmc.ess_bulk(x).min() for x in draws.values()])
