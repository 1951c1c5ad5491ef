"""Results print in one style: a line that says how they ended, and never their arrays."""

import dataclasses
import re
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import densor as dn


def solve(y0):
    return dn.ode.solve(square, y0, 0.0, 2.0, saveat=np.linspace(0, 2, 500), throw=False)


def square(t, y, args):
    return y * y


def sinkhorn(**options):
    points = np.linspace(0, 1, 30, dtype=np.float32)
    return dn.transport.sinkhorn(dn.transport.Cloud(points), dn.transport.Cloud(points**2), epsilon=0.01, **options)


def stacked(*results):
    """What `vmap` would return."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *results)


@pytest.fixture(scope="module")
def results():
    options = {"num_draws": 20, "num_warmup": 0, "num_chains": 2, "kernel": dn.mcmc.HMC(0.5, 3), "adaptation": None}
    with pytest.warns(dn.DensorWarning):
        init = {"<a>": 0.0, "b": jnp.zeros(40)}
        samples = dn.mcmc.sample(lambda p: -(p["<a>"] ** 2) - p["b"] @ p["b"], init, key=jax.random.key(0), **options)
    losses = np.linspace(2, 1, 1000)
    return {
        "Solution": solve(-1.0),
        "Transport": sinkhorn(),
        "Barycenter": dn.transport.Barycenter(jnp.ones((9, 9)), jnp.array(True), jnp.array(7), jnp.array(1e-4)),
        "Samples": samples,
        "FitResult": dn.train.FitResult(jnp.ones(1000), None, None, losses, None, np.zeros(1000, bool)),
    }


def check_line(text, name):
    assert re.fullmatch(rf"{name}\(.*\)", text) and len(text) <= 120 and "Array" not in text


@pytest.mark.parametrize("name", ["Solution", "Transport", "Barycenter", "Samples", "FitResult"])
def test_a_result_is_one_line(results, name):
    result = results[name]
    check_line(repr(result), name)
    assert str(result) == repr(result)
    # IPython goes up the classes, and takes the first that has its own `__repr__` or a printer, as `tuple` does.
    assert "__repr__" in vars(type(result)) and not isinstance(result, tuple | dict)


@pytest.mark.parametrize("name", ["Solution", "Transport", "Barycenter", "Samples"])
def test_a_transformed_result_is_one_line(results, name):
    result, traced = results[name], []
    shapes = jax.eval_shape(lambda r: traced.append(repr(r)) or r, result)
    others = shapes, stacked(result, result), jax.tree.map(lambda x: None, result), jax.tree.map(np.shape, result)
    gradient = jax.tree.map(lambda x: x if x.dtype.kind == "f" else np.zeros(x.shape, jax.dtypes.float0), result)
    for text in (*traced, *map(repr, (*others, gradient))):
        check_line(text, name)


def test_a_solution_says_how_it_ended(results):
    good, bad = results["Solution"], solve(1.0)
    assert repr(good) == f"Solution(SUCCESS at t = 2, {good.stats['num_steps']} steps)"
    assert re.fullmatch(r"Solution\(BLOW_UP at t = [\d.]+, \d+ steps, see explain\(\)\)", repr(bad))
    assert repr(stacked(good, bad, good)) == "Solution(batch of 3, 2 SUCCESS, 1 BLOW_UP, see explain())"
    jax.eval_shape(lambda sol: np.testing.assert_equal(repr(sol), "Solution(traced)"), good)


def test_a_transport_says_whether_it_converged(results):
    good = results["Transport"]
    bad = dataclasses.replace(good, converged=jnp.array(False), iterations=jnp.array(1), marginal_error=jnp.array(0.5))
    assert repr(good).startswith(f"Transport(cost {good.cost:.6g}, converged in {good.iterations} iterations, ")
    assert repr(bad).endswith(", NOT converged after 1 iteration, marginal error 0.5)")
    assert repr(stacked(good, bad)) == "Transport(batch of 2, 1 converged)"


def test_samples_count_what_went_wrong(results):
    stats = {**results["Samples"].stats, "diverging": np.eye(2, 20, dtype=bool)}
    result = dataclasses.replace(results["Samples"], stats=stats, warnings=("slow",))
    assert repr(result) == "Samples(2 chains of 20 draws of <a>, b, 2 diverged, 1 warning)"
    assert repr(stacked(result, result, result)) == "Samples(batch of 3, 2 chains of 20 draws of <a>, b, 6 diverged)"


def test_a_summary_is_the_same_short_table_in_a_terminal_and_in_a_notebook(results):
    summary = results["Samples"].summary()
    *lines, rest = repr(summary).splitlines()
    table, note = ElementTree.fromstring(f"<div>{summary._repr_html_()}</div>")
    assert [[cell.text for cell in row if cell.text] for row in table.iter("tr")] == [line.split() for line in lines]
    assert note.text == rest == "... and 21 more rows, which print() shows"
    assert len(str(summary).splitlines()) == 1 + 41
