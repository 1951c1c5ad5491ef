"""Failures inside `Parallel` and `fit` must reach their own caller, and leave no device waiting in a collective."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import on_cpu, or_one

import densor as dn
from densor._common.raising import raise_if, warn_if

STARTS = np.array([0.1, 0.2, 5.0, 0.3], np.float32)  # the third blows up


def growth(rate, y0, key=None):
    return jnp.mean(dn.ode.solve(lambda t, y, a: a * y * y, y0, 0.0, 1.0, rate).y1)


def test_parallel_raises_once_all_devices_are_done():
    parallel = dn.train.Parallel(growth, in_axes=(None, 0), reduce="mean", devices=or_one(4))
    with pytest.raises(dn.SolveError, match="blows up"):
        parallel(1.0, STARTS)
    np.testing.assert_allclose(parallel(1.0, np.full(4, 0.5, np.float32)), 1, rtol=1e-3)
    with pytest.warns(dn.DensorWarning, match="blows up"):
        assert np.isnan(jax.jit(parallel)(1.0, STARTS))


def test_fit_skips_the_step_and_says_why():
    def data(step):
        return STARTS if step == 1 else STARTS / 10

    with pytest.warns(dn.DensorWarning, match="(?s)1 of 3 steps.*blows up"):
        run = dn.train.fit(growth, 1.0, data, optax.sgd(0.01), key=jax.random.key(0), steps=3, devices=or_one(4))
    assert run.skipped.tolist() == [False, True, False]
    assert np.isfinite(run.model)


@on_cpu()
def test_a_mesh_that_the_user_has_set_is_no_obstacle():
    def loss(w, x, key=None):
        return jnp.mean((x - w) ** 2)

    with jax.set_mesh(jax.make_mesh((8,), ("mine",), devices=jax.devices("cpu"))):
        actual = dn.train.Parallel(loss, in_axes=(None, 0), reduce="mean", devices=2)(0.0, np.full(4, 2.0))
        run = dn.train.fit(loss, 0.0, np.full(4, 2.0), optax.sgd(0.5), key=jax.random.key(0), steps=1, devices=2)
    assert (actual, run.model) == (4, 2)


def test_a_solve_can_warn_and_spoil_only_the_failed_member():
    def end(y0):
        return dn.ode.solve(lambda t, y, _: y * y, y0, 0.0, 1.0, throw="warn").y1

    with pytest.warns(dn.DensorWarning, match="(?s)member 2.*blows up"):
        actual = np.asarray(jax.jit(jax.vmap(end))(STARTS))
    np.testing.assert_allclose(actual, np.where(STARTS < 1, STARTS / (1 - STARTS), np.nan), rtol=1e-3)


def test_unconverged_transport_in_the_loss_warns_once_from_the_call_of_fit():
    def loss(w, points, key):
        a, b = dn.transport.Cloud(w * points), dn.transport.Cloud(points**2)
        return dn.transport.sinkhorn(a, b, epsilon=1e-3, max_iterations=2).cost

    points = np.linspace(0, 1, 32, dtype=np.float32)
    with pytest.warns(dn.DensorWarning, match="The loss warned.*sinkhorn did not converge") as caught:
        run = dn.train.fit(loss, jnp.ones(()), points, optax.sgd(0.1), key=jax.random.key(0), steps=20)
    assert [each.filename for each in caught] == [__file__]
    assert not run.skipped.any()


def too_large(x):
    return dn.SolveError(f"{x.max():.0f} is too large")


def limited(w, x, key=None):
    """A cheap stand-in for a solve, which fails for entries above 1."""
    return jnp.mean((w - raise_if(jnp.any(x > 1), x, too_large, x)) ** 2)


def outcome(function, *args):
    try:
        return function(*args)
    except dn.DensorError as error:
        return error


def test_a_parallel_does_not_get_the_error_of_another_thread():
    """One call is held open, in its tracing, while the other thread's calls fail."""
    failing = dn.train.Parallel(limited, in_axes=(None, 0), reduce="mean", devices=or_one(2))
    others = []

    def fail_meanwhile():
        others.append(outcome(failing, 0.0, np.full(2, 7.0)))
        with pytest.warns(dn.DensorWarning, match="8 is too large"):
            jax.jit(failing)(0.0, np.full(2, 8.0)).block_until_ready()

    def healthy(w, x):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(fail_meanwhile).result()
        return limited(w, x)

    assert dn.train.Parallel(healthy, in_axes=(None, 0), reduce="mean", devices=or_one(2))(0.0, np.ones(2)) == 1
    assert [str(error) for error in others] == ["7 is too large"]


def test_threads_that_share_a_parallel_each_get_their_own_errors():
    parallel = dn.train.Parallel(limited, in_axes=(None, 0), reduce="mean", devices=or_one(2))
    with ThreadPoolExecutor(3) as pool:
        actual = list(pool.map(lambda n: outcome(parallel, 0.0, np.array([1.0, n if n % 2 else 1])), range(2, 200)))
    assert [str(x) for x in actual] == [f"{n} is too large" if n % 2 else "1.0" for n in range(2, 200)]


def test_concurrent_fits_of_one_loss_each_get_their_own_failures():
    optimizer, barrier = optax.sgd(0.1), threading.Barrier(2, timeout=120)

    def run(value):
        def data(step):
            barrier.wait()
            return np.array([0, value], np.float32)

        options = {"key": jax.random.key(0), "steps": 4, "max_consecutive_errors": 3, "devices": or_one(2)}
        return outcome(lambda: dn.train.fit(limited, 0.0, data, optimizer, **options))

    with ThreadPoolExecutor(2) as pool:
        five, nine = pool.map(run, (5, 9))
        failed, healthy = pool.map(run, (5, 1))  # Any warning would be an error here.
    assert str(five).endswith("5 is too large") and str(nine).endswith("9 is too large")
    assert str(failed).endswith("5 is too large") and not healthy.skipped.any()


@pytest.mark.parametrize("transform", [jax.grad, jax.disable_jit(), lambda f: jax.vmap(f, (0, None))])
def test_a_parallel_that_is_not_under_jit_raises_the_plain_error(transform):
    for _ in range(2):  # The second must not be handed the first one's compiled code.
        parallel = dn.train.Parallel(limited, in_axes=(None, 0), reduce="mean", devices=or_one(2))
        with pytest.raises(dn.SolveError, match=r"^3 is too large"):
            transform(parallel)(jnp.zeros(1), np.array([0.0, 3.0]))


def test_parallel_gives_one_warning_at_the_line_of_its_call():
    parallel = dn.train.Parallel(lambda x: warn_if(jnp.any(x > 1), x, too_large, x), devices=or_one(4))
    with pytest.warns(dn.DensorWarning, match="2 is too large") as caught:
        np.testing.assert_array_equal(parallel(np.full(4, 2.0)), 2)
    assert [each.filename for each in caught] == [__file__]


def test_fit_tells_of_a_failure_that_skips_no_step():
    def loss(w, x, key):
        return w**2, limited(0.0, x)

    with pytest.warns(dn.DensorWarning, match="Something failed inside the loss.*4 is too large"):
        run = dn.train.fit(loss, 1.0, np.full(8, 4.0), optax.sgd(0.1), key=jax.random.key(0), steps=2, has_aux=True)
    assert np.isnan(run.metrics).all() and not run.skipped.any()


def test_parallel_raises_the_failure_that_caused_the_others():
    def checked(x):
        return raise_if(~jnp.all(x < 1), x, too_large, x)

    with pytest.raises(dn.SolveError, match="2 is too large"):
        dn.train.Parallel(lambda x: checked(checked(x)), devices=1)(np.full(1, 2.0))
