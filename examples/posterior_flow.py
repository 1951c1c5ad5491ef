"""Fit a flow to draws from a posterior, check its density against the true one, and estimate the evidence.

NUTS gives draws, but no normalised density. The flow has a normalised density, so the ratios of the model's joint
density to the flow's are importance weights. Their mean is the evidence (the marginal likelihood), and they are all
equal if the flow is exact. The readings are made up.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from _shared import options, save
from jax.scipy.stats import norm
from matplotlib.figure import Figure
from scipy.special import logsumexp

import densor as dn

TIMES, READINGS, NOISE = np.array([1, 2, 3, 4, 6]), np.array([58, 79, 131, 128, 172]), 20


def log_joint(x):
    """Return the log of the prior times the likelihood, for readings that rise exponentially towards a level.

    `x` holds the logs of the level and the rate. The readings end too soon to tell a high level from a fast rate.
    """
    level, rate = jnp.exp(x)
    prior = norm.logpdf(x, np.log([200, 0.3]), np.array([0.4, 1.0])).sum()
    return prior + norm.logpdf(READINGS, level * (1 - jnp.exp(-rate * TIMES)), NOISE).sum()


def fit_flow(draws, steps, key):
    """Train a continuous normalizing flow on the draws, by flow matching."""
    field_key, fit_key = jax.random.split(key)
    flow = dn.flows.CNF(dn.flows.MLPField(2, 64, 3, key=field_key), 2, mean=draws.mean(0), scale=draws.std(0))
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, steps))
    return dn.train.fit(dn.flows.flow_matching_loss, flow, draws, optimizer, key=fit_key, steps=steps, batch_size=256)


def report(log_weights):
    """Print what the importance weights say about the evidence and the flow's accuracy. Return the log-evidence."""
    log_evidence = logsumexp(log_weights) - np.log(len(log_weights))
    weights = np.exp(log_weights - log_evidence)
    print(f"The log-evidence is {log_evidence:.3f} ± {weights.std() / len(weights) ** 0.5:.3f}.")
    print(f"KL(flow | posterior) is {log_evidence - log_weights.mean():.3f} nats.")
    print(f"{1 / np.mean(weights**2):.0%} of the flow's draws are effective.")
    return log_evidence


def draw(draws, flow, log_posterior, log_flow):
    figure = Figure(figsize=(13, 4.2), layout="constrained")
    sampled, learnt, compared = figure.subplots(1, 3)
    dn.plot.flow(flow, limits=[(4.3, 6.9), (-2.7, -0.1)], resolution=80, ax=learnt)
    sampled.plot(*draws.T, ".", markersize=1, alpha=0.3)
    sampled.set(title="draws from NUTS", xlim=learnt.get_xlim(), ylim=learnt.get_ylim(), aspect=1)
    for ax in sampled, learnt:
        ax.set(xlabel="log level", ylabel="log rate")
    compared.plot(log_posterior, log_flow, ".", markersize=2)
    compared.axline((0, 0), slope=1, color="k", linewidth=0.5)
    compared.set(title="log-densities at the flow's draws", xlabel="of the posterior", ylabel="of the flow")
    return figure


def main(small):
    num_draws, steps = (2000, 1500) if small else (10_000, 10_000)
    sample_key, fit_key, check_key = jax.random.split(jax.random.key(0), 3)
    adaptation = dn.mcmc.WindowAdaptation(target_accept=0.95)  # The posterior is a thin, curved ridge.
    result = dn.mcmc.sample(log_joint, np.log([200, 0.3]), key=sample_key, num_draws=num_draws, adaptation=adaptation)
    draws = result.as_matrix()
    flow = fit_flow(draws, steps, fit_key).model
    x, log_flow = flow.sample_and_log_prob(4000, key=check_key)
    log_weights = np.asarray(jax.jit(jax.vmap(log_joint))(x) - log_flow)
    log_evidence = report(log_weights)
    save(draw(draws, flow, log_flow + log_weights - log_evidence, log_flow), "build/posterior_flow.png")
    return np.asarray(x), np.asarray(log_flow), log_evidence


if __name__ == "__main__":
    main(**options())
