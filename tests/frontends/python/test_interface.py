"""How `map_reduce` treats its arguments, its closures and JAX's transformations, and what it refuses."""

import doctest

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import on_cpu
from jax.sharding import PartitionSpec as P

import densor as dn
from densor.frontends.python import api
from frontends.python.reference import assert_trees_close, nested_vmaps

X, Y = np.random.default_rng(0).random((2, 8, 3), np.float32)


def gauss(x, y):
    return jnp.exp(-jnp.sum((x - y) ** 2))


GAUSS, EXPECTED = dn.map_reduce(gauss, "i, j -> i"), np.exp(-((X[:, None] - Y) ** 2).sum(2)).sum(1)


def test_the_docstring():
    assert doctest.testmod(api) == (0, 2)


def test_a_closed_over_value_is_read_afresh_and_may_be_traced():
    state = {"scale": 1.0}
    kernel = dn.map_reduce(lambda x, y: state["scale"] * gauss(x, y), "i, j -> i")

    def total(scale):
        state["scale"] = scale
        return kernel(X, Y).sum()

    np.testing.assert_allclose(
        [total(1.0), total(2.0), jax.grad(total)(3.0)], EXPECTED.sum() * np.array([1, 2, 1]), 1e-6
    )
    np.testing.assert_allclose(jax.jit(jax.vmap(total))(jnp.arange(3.0)), EXPECTED.sum() * np.arange(3), 1e-6)


@pytest.mark.parametrize("function", [jnp.sin, jax.nn.relu, jnp.sort])
def test_new_values_and_a_new_function_object_compile_nothing(function, caplog):
    def call(scale):
        return dn.map_reduce(lambda x, y, s: function(x * s - y), "i, j, _ -> i")(X + scale, Y, scale)

    call(1.0)
    with jax.log_compiles():
        call(2.0)
    assert "Compiling" not in caplog.text
    with jax.log_compiles():
        dn.map_reduce(lambda x, y: function(x * 3 - y), "i, j -> j")(X, Y)
    assert "Compiling" in caplog.text


def test_arguments_as_users_have_them():
    for x in (X.astype(">f4"), X.astype(float), np.asfortranarray(X), pd.DataFrame(X), jnp.asarray(X)):
        np.testing.assert_allclose(GAUSS(x, Y), EXPECTED, 1e-6)
    half = GAUSS(X.astype(jnp.bfloat16), Y.astype(jnp.bfloat16))
    assert half.dtype == jnp.bfloat16
    np.testing.assert_allclose(half.astype(float), EXPECTED, 2**-6)


def test_numpy_data_that_a_jitted_function_closes_over():
    def term(x, y, scale):
        return jax.nn.softplus(x) @ y * scale

    found = jax.jit(lambda scale: dn.map_reduce(term, "i, j, _ -> i")(X, Y, scale))(2.0)
    np.testing.assert_allclose(found, 2 * np.log1p(np.exp(X)) @ Y.sum(0), 1e-6)


def test_a_product_with_a_false_mask_is_zero_as_in_jax():
    coulomb, x = dn.map_reduce(lambda x, y: (x != y) * (1 / jnp.abs(x - y)), "i, j -> i"), np.array([0.0, 1, 2])
    assert coulomb(x, x).tolist() == [1.5, 2, 1.5]


def test_a_module_keeps_its_functions_and_settings():
    network = eqx.nn.MLP(3, "scalar", 5, 1, key=jax.random.key(0))
    kernel = dn.map_reduce(lambda x, y, network, power: network(x - y) ** power, "i, j, _, _ -> i")
    expected = nested_vmaps(lambda x, y: network(x - y) ** 2, "i, j -> i")(X, Y)
    assert_trees_close(kernel(X, Y, network, 2), expected, 1e-6)


@pytest.mark.parametrize("reduce", ["sum", "prod", "min", "max", "logsumexp", dn.smallest(2)], ids=str)
@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint32])
def test_integers_and_booleans_get_the_types_of_jax_numpy(reduce, dtype):
    def term(x, y):
        return (100 * x * y).astype(dtype)

    found = dn.map_reduce(term, "i, j -> i", reduce)(X[:, 0], Y[:3, 0])
    as_given = term if reduce != "logsumexp" else lambda x, y: term(x, y).astype(float)
    expected = nested_vmaps(as_given, "i, j -> i", reduce)(X[:, 0], Y[:3, 0])
    assert jax.tree.map(jnp.result_type, found) == jax.tree.map(jnp.result_type, expected)
    assert_trees_close(found, expected, 1e-6)


@pytest.mark.parametrize("function", [jnp.sin, jnp.sort])
def test_no_points(function):
    def term(x, y):
        return function(x - y)[0]

    empty = {"sum": 0, "prod": 1, "min": np.inf, "max": -np.inf, "logsumexp": -np.inf, "argmin": -1}
    for reduce, expected in empty.items():
        assert dn.map_reduce(term, "i, j -> i", reduce)(X[:2], Y[:0]).tolist() == [expected] * 2
    assert np.isnan(dn.map_reduce(lambda x, y: (term(x, y), y), "i, j -> i", "softmax")(X, Y[:0])).all()
    assert dn.map_reduce(term, "i, j -> i", dn.smallest(2))(X[:0], Y)[1].shape == (0, 2)


def test_nothing_to_reduce():
    np.testing.assert_allclose(dn.map_reduce(gauss, "i, j -> j i")(X, Y).sum(0), EXPECTED, 1e-6)


@on_cpu()
@pytest.mark.parametrize("function", [jax.nn.softplus, jnp.sort])
def test_inside_shard_map_and_on_sharded_inputs(function):
    def loss(kernel_of, x, scale):
        return kernel_of(lambda x, y: function(jnp.sin(x) * scale - y * scale), "i, j -> i")(x, Y).sum()

    mesh, expected = (
        jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu")[:4]),
        jax.grad(loss, (1, 2))(nested_vmaps, X, 2.0),
    )
    x = jax.device_put(X, jax.NamedSharding(mesh, P("rows")))
    local = jax.shard_map(
        lambda *args: loss(dn.map_reduce, *args)[None], in_specs=(P("rows"), P()), out_specs=P("rows")
    )
    with jax.set_mesh(mesh):
        assert_trees_close(jax.jit(jax.grad(lambda *args: local(*args).sum(), (0, 1)))(x, 2.0), expected, 1e-5)
        assert_trees_close(jax.jit(jax.grad(lambda *args: loss(dn.map_reduce, *args), (0, 1)))(x, 2.0), expected, 1e-5)


@on_cpu()
def test_a_python_term_gets_the_rewrites_of_the_text_form():
    def explain(fn, signature, reduce, *shapes):
        return dn.map_reduce(fn, signature, reduce).explain(*(jax.ShapeDtypeStruct(s, np.float32) for s in shapes))

    def distance(x, y):
        return -jnp.linalg.norm(x - y)

    assert "skips each tile" in explain(distance, "i, j -> i", "logsumexp", (4000, 3), (4000, 3))
    assert "with the small steps centre" in explain(distance, "i, j -> i", "logsumexp", (4000, 64), (4000, 64))
    assert "factorised" in explain(jnp.add, "p y, x p -> x y", "logsumexp", (256, 256), (256, 256))
    attention = explain(lambda q, k, v: (q @ k, v), "i, j, j -> i", "softmax", *[(1024, 64)] * 3)
    assert attention.count("a matrix product gives") == attention.count("weights serve all") == 1


@pytest.mark.parametrize(
    ("signature", "reduce", "message"),
    [
        ("i, j", "sum", "must have one `->`"),
        ("i, -> i", "sum", "Write `_`"),
        ("i, j -> k", "sum", "`k` in the result, but in no argument"),
        ("i, j -> i, j", "sum", "`i,` where the name of an index should be"),
        ("i i, j -> i", "sum", "repeats `i`"),
        ("i, j ->", "argmin", "exactly one reduced index"),
        ("i, j -> i j", dn.smallest(2), r"smallest\(2\) needs exactly one reduced index"),
        ("i, j -> i j", "softmax", "needs an index to reduce"),
        ("i, j, j -> i", "sum", "has 3 arguments, but the kernel was called with 2"),
        ("i a b, j -> i", "sum", r"`x` has shape \(8, 3\), but the signature gives it the leading axes `i a b`"),
        ("i j, j -> i", "sum", r"Index `j` has size 3 in `x` \(axis 1\), but 8 in `y` \(axis 0\)"),
        ("i, j -> i", dn.smallest(9), "`k` is 9, but index `j` has only 8 values"),
        ("i, j -> i", "softmax", r"`gauss` \(.*test_interface.py:\d+\) must return `\(logit, value\)`"),
    ],
)
def test_a_signature_that_does_not_fit_is_refused(signature, reduce, message):
    with pytest.raises(dn.ProgramError, match=message):
        dn.map_reduce(gauss, signature, reduce)(X, Y)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dn.map_reduce(gauss, "i, j -> i", "mean"), ValueError, "`reduce` must be one of"),
        (lambda: dn.map_reduce(gauss, "i, j -> i", backend="gpu"), ValueError, "`backend`"),
        (lambda: dn.map_reduce("i, j -> i", gauss), TypeError, "`fn` must be a function"),
        (lambda: dn.smallest(0), ValueError, "`k`"),
        (lambda: dn.smallest(2.0), TypeError, "`k`"),
        (lambda: dn.map_reduce(gauss, "i, j, j -> i")(X, Y, Y), TypeError, r"`fn` is called as fn\(x, y, argument 2\)"),
        (lambda: GAUSS({"a": X, "b": X[:5]}, Y), dn.ProgramError, r"8 in `x\['a'\]` .* but 5 in `x\['b'\]`"),
        (lambda: GAUSS(X.tolist(), Y), dn.ProgramError, "make it an array"),
        (lambda: GAUSS(None, Y), dn.ProgramError, "`x` holds no array"),
        (lambda: GAUSS(np.array([1 << 40]), Y), dn.ProgramError, "do not fit in int32"),
        (lambda: dn.map_reduce(lambda x, y: None, "i, j -> i")(X, Y), dn.ProgramError, "returns no array"),
        (lambda: dn.map_reduce(lambda x, y: 1j * x, "i, j -> i", "min")(X, Y), dn.ProgramError, "cannot reduce"),
        (lambda: dn.map_reduce(lambda x, y: (x, y[0]), "i, j -> i", "softmax")(X, Y), dn.ProgramError, "broadcast"),
    ],
)
def test_other_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_error_in_the_term_has_the_users_line_in_its_traceback():
    with pytest.raises(TypeError) as caught:
        GAUSS(X, Y[:, :2])
    assert "gauss" in [entry.name for entry in caught.traceback]
