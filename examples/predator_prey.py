"""Fit the Lotka-Volterra equations to noisy counts of hares and lynxes, and plot the posterior.

The counts are simulated, with rates near those that fit the Hudson's Bay Company's pelts.
"""

import jax
import jax.numpy as jnp
import numpy as np
from _shared import options, save
from jax.scipy.stats import norm
from matplotlib.figure import Figure

import densor as dn

YEARS = np.arange(21.0)
TRUTH = {"rates": np.array([0.55, 0.028, 0.8, 0.024]), "start": np.array([34.0, 5.9]), "noise": 0.25}


def populations(p, times=YEARS):
    """Solve the equations with the parameters `p`, and return the numbers of hares and lynxes at `times`."""

    def field(t, z, rates):
        birth, predation, death, growth = rates
        return jnp.stack([(birth - predation * z[1]) * z[0], (growth * z[0] - death) * z[1]])

    # With `throw=False` a failed solve gives NaN, which the sampler counts as a divergent transition.
    return dn.ode.solve(field, p["start"], 0.0, times[-1], p["rates"], saveat=times, max_steps=1000, throw=False).ys


def log_prob(p, counts):
    """Return the log-posterior, up to a constant. The noise in the counts is log-normal."""

    def log_normal(x, median, sd):
        return jnp.sum(norm.logpdf(jnp.log(x), jnp.log(median), sd) - jnp.log(x))

    prior = norm.logpdf(p["rates"], np.array([1, 0.05, 1, 0.05]), np.array([0.5, 0.05, 0.5, 0.05])).sum()
    prior += log_normal(p["start"], 10, 1) + log_normal(p["noise"], 0.4, 1)
    return prior + log_normal(counts, populations(p), p["noise"])


def fit(**options):
    """Simulate the counts, and return them with draws from their posterior. `options` go to `dn.mcmc.sample`."""
    counts = populations(TRUTH) * np.exp(TRUTH["noise"] * np.random.default_rng(0).standard_normal((len(YEARS), 2)))
    # The posterior has a minor mode at each wrong period, so start near the ten-year period of the counts.
    init = {"rates": np.array([0.6, 0.03, 0.7, 0.03]), "start": counts[0], "noise": 0.5}
    key, constraints = jax.random.key(0), dn.mcmc.positive
    return counts, dn.mcmc.sample(log_prob, init, key=key, args=(counts,), constraints=constraints, **options)


def draw(counts, result):
    times = np.linspace(0, YEARS[-1], 200)
    some = jax.tree.map(lambda x: x[:, ::10].reshape(-1, *x.shape[2:]), result.draws)
    low, high = np.quantile(jax.vmap(lambda p: populations(p, times))(some), (0.05, 0.95), axis=0)
    figure = Figure(figsize=(12, 4), layout="constrained")
    axes, chains = figure.subplots(1, 2, width_ratios=(3, 2))
    for n, name in enumerate(("hares", "lynxes")):
        axes.fill_between(times, low[:, n], high[:, n], color=f"C{n}", alpha=0.3, label=f"{name}: 90% of the posterior")
        axes.plot(YEARS, counts[:, n], "o", color=f"C{n}")
    axes.set(xlabel="year", ylabel="thousands", ylim=(0, 110), xticks=YEARS[::5])
    axes.legend(ncols=2)
    dn.plot.chains(result, "rates[0]", ax=chains)
    return figure


def main(small):
    counts, result = fit(num_draws=1000 if small else 4000, adaptation=dn.mcmc.WindowAdaptation(target_accept=0.9))
    print(result.summary())
    save(draw(counts, result), "build/predator_prey.png")
    return result


if __name__ == "__main__":
    main(**options())
