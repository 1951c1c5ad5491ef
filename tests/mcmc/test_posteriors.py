"""Densities that hold kernels and solves, and seven posteriors with reference draws."""

import os

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import densor as dn
from benchmarks.mcmc import posteriors
from mcmc.densities import assert_mean, assert_moments, sample


def test_a_density_may_hold_a_kernel():
    distances = dn.define("""def distances(float(N, D) points, float(D) x) -> (out) {
        out(i) +=! (points(i, c) - x(c)) * (points(i, c) - x(c))
    }""")
    points = np.random.default_rng(0).normal(size=(10, 2)).astype(np.float32)
    result = sample(lambda x, points: -distances(points, x).sum() / 2, np.zeros(2), args=(points,))
    assert_moments(result.draws, points.mean(0), 1 / 10)


def test_a_density_may_hold_a_solve_whose_failures_are_divergences():
    def log_prob(y0):
        """y' = y^2 blows up before t = 1 from above 1. Below that 1 - 1 / y(1) = 2 - 1 / y0, which gives y0 back."""
        end = dn.ode.solve(lambda t, y, _: y**2, y0, 0.0, 1.0, rtol=1e-5, atol=1e-7, max_steps=200, throw=False).ys
        end = jnp.ravel(end)[-1]
        return -((end / (1 + end) - 0.6) ** 2) / 2 / 0.25**2

    result = sample(log_prob, 0.5)
    assert any("diverged" in message for message in result.warnings)
    cut = stats.truncnorm(-np.inf, (1 - 0.6) / 0.25, 0.6, 0.25)
    assert np.any(result.stats["diverging"]) and result.draws.max() < 1.001
    assert_mean(result.draws, cut.mean())
    assert_mean(result.draws > 0.9, cut.sf(0.9))


@pytest.mark.skipif(not os.environ.get("POSTERIORDB"), reason="POSTERIORDB names no checkout of posteriordb")
@pytest.mark.parametrize("name", posteriors.POSTERIORS)
def test_a_posterior_agrees_with_its_reference(x64, name):
    posterior = posteriors.POSTERIORS[name]
    options = {"args": (posteriors.load(posterior),), "constraints": posterior.constraints, "num_draws": 2500}
    distance, r_hat = posteriors.agreement(posterior, sample(posterior.log_prob, posterior.init, **options).draws)
    assert distance < 4 and r_hat < 1.01
