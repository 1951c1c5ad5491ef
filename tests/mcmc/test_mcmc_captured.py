"""Data that a density reads from its surroundings is never stale, and bookkeeping there compiles nothing."""

import functools

import jax
import numpy as np
import pytest

import densor as dn
from densor.mcmc.captured import snapshot

LEVEL = 0.0


def centre():
    return LEVEL


def around_a_global(x):
    return -((x - centre()) ** 2) / 2


class Model:
    def __init__(self):
        self.data, self.calls = {"y": np.zeros(3)}, 0

    def log_prob(self, x):
        self.calls += 1
        return -(((x - self.data["y"]) ** 2).sum())


def test_a_new_value_of_a_global_gives_the_new_posterior(monkeypatch):
    for level in (0, 10):
        monkeypatch.setitem(globals(), "LEVEL", level)
        draws = dn.mcmc.sample(around_a_global, 0.0, key=jax.random.key(0)).draws
        assert draws.mean() == pytest.approx(level, abs=4 * dn.mcmc.mcse_mean(draws))


def test_changes_are_seen_through_methods_partials_and_in_place():
    model = Model()
    for function in (model.log_prob, functools.partial(Model.log_prob, model)):
        before = snapshot(function)
        function(0.0)
        assert snapshot(function) == before
        model.data["y"][1] += 1
        assert snapshot(function) != before


def test_counting_calls_is_no_change():
    count, calls, table = 0, [], {"n": 0}

    def log_prob(x):
        nonlocal count
        count += 1
        table["n"] += 1
        calls.append(1)

    before = snapshot(log_prob)
    log_prob(0.0)
    assert snapshot(log_prob) == before
