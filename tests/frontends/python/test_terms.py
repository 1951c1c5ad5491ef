"""Python terms against nested `vmap`s in float64. Set DENSOR_TEST_PROGRAMS for more random terms."""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special

import densor as dn
from frontends.python.reference import assert_trees_close, derivatives, nested_vmaps

pytestmark = pytest.mark.usefixtures("x64", "quick_compiles")
PROGRAMS = int(os.environ.get("DENSOR_TEST_PROGRAMS") or 3)
TABLE = np.linspace(-1, 1, 7) ** 3


@jax.custom_jvp
def damped(v):
    """A function whose rule is not its true derivative, mixes the entries, and calls the function itself."""
    return jnp.sin(v)


@damped.defjvp
def damped_jvp(primals, tangents):
    (v,), (t,) = primals, tangents
    return damped(v), 0.5 * damped(v[::-1]) * t + t.sum()


def position(v, count):
    """An integer that depends on the data, and may be negative or out of range."""
    return jnp.floor(count * v[0]).astype(int)


# Each function takes a vector of 4 numbers, and returns one of 4. None makes its argument much larger.
OPERATIONS = {
    "powers": lambda v: (1 + v**2) ** -1.5 + (1 + v**2) ** -2 + lax.rsqrt(2 + v**4) + jnp.tanh(v) ** 3,
    "exponentials": lambda v: jnp.log1p(jnp.exp(-v * v)) + jnp.expm1(jnp.cos(v)) + jnp.log2(1 + jnp.exp2(jnp.sin(v))),
    "angles": lambda v: jnp.arccos(jnp.sin(v) / 2) * jnp.arctan2(v, 1 + v[::-1] ** 2) + jnp.arctan(v),
    "special": lambda v: special.erf(v) + special.erfc(v / 2) + special.gammaln(2 + jnp.sin(v)),
    "activations": lambda v: jax.nn.relu(v) + jax.nn.softplus(-v) + jax.nn.gelu(v) - jax.nn.silu(v) + jax.nn.elu(v),
    "kinks": lambda v: jnp.clip(v, -0.3, 0.4) + jnp.abs(v) * jnp.sign(v[0]) + lax.clamp(-0.2, v, 0.5),
    "rounding": lambda v: v * jnp.cos(jnp.round(3 * v) + jnp.floor(v) + jnp.ceil(2 * v) + jnp.trunc(v)),
    "where": lambda v: jnp.where((v > 0) & ~(v[0] > v[1]) | (v > 0.5) ^ (v < 1), v, jnp.sin(v)),
    "any": lambda v: v * (1 + jnp.any(v > 0.7) - jnp.all(v > -0.5)) / (1 + jnp.sum(v > 0)),
    "reductions": lambda v: v / (1 + jnp.linalg.norm(v)) + v.max() - v.min() * jnp.prod(jnp.cos(v)) + v.mean(),
    "softmax": lambda v: jax.nn.softmax(v) + jax.nn.logsumexp(v) / 4,
    "argmax": lambda v: v * v[jnp.argmax(v)] / (1 + v @ v) + jnp.argmin(v),
    "cumulative": lambda v: jnp.cumsum(v) / 4 + lax.cummax(v, reverse=True) * jnp.cumprod(jnp.cos(v)),
    "matrices": lambda v: jnp.sin(jnp.outer(v, v[::-1]) @ v) + jnp.trace(jnp.outer(v, jnp.cos(v)).T) / 4,
    "einsum": lambda v: jnp.sin(jnp.einsum("ab,ac->bac", v.reshape(2, 2), v.reshape(2, 2).T)).ravel()[1::2],
    "joins": lambda v: jnp.concatenate([jnp.roll(v, 1)[:1], jnp.stack([v[3], v[0]]), jnp.split(v, [3])[1]]),
    "pads": lambda v: lax.pad(v[:2], 0.5, [(1, 0, 1)]) + jnp.tile(v[2:], 2) + jnp.pad(v, (2, 0))[:4],
    "cross": lambda v: jnp.sin(jnp.append(jnp.cross(v[:3], v[1:]), sum(v))),
    "lookups": lambda v: v * jnp.asarray(TABLE)[position(v, 9)] + jnp.asarray(TABLE)[(5 * v).astype(int)],
    "fills": lambda v: jnp.take(v, (4 * v).astype(int), mode="fill", fill_value=0.25) + v[jnp.array([2, 0, 0, 3])],
    "slices": lambda v: lax.dynamic_update_slice(v, lax.dynamic_slice(v, [position(v, 5)], [2]), [position(-v, 3)]),
    "updates": lambda v: v.at[position(v, 6)].set(v[1]).at[jnp.array([0, 2, 0])].add(v[1:]),
    "integers": lambda v: (
        v * jnp.cos(lax.div(position(v, 20), 3) + lax.rem(position(v, 20), -3) + position(v, 9) // -2)
    ),
    "interp": lambda v: jnp.interp(v, jnp.linspace(-1, 1, 7), TABLE),
    "cond": lambda v: lax.cond(v[0] > 0, jnp.sin, lambda v: lax.switch(position(-v, 3), [jnp.cos, jnp.tanh], v), v),
    "loops": lambda v: lax.fori_loop(0, 3, lambda n, u: jnp.sin(u) + n, lax.scan(lambda c, x: (c * x, c), 1.0, v)[1]),
    "grad": lambda v: jax.grad(lambda u: jnp.tanh(u[:2] @ u[2:]) + jax.nn.softplus(u[1]))(v),
    "custom": damped,
    "checkpoint": lambda v: jax.checkpoint(jnp.sin)(v) * lax.stop_gradient(jnp.cos(v)),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_kind_of_operation_is_compiled_and_right(name):
    def term(x, y):
        return OPERATIONS[name](x - y) @ y

    args = tuple(np.random.default_rng(0).normal(0, 0.6, (2, 9, 4)))
    kernel = dn.map_reduce(term, "i, j -> i")
    assert "xla" not in kernel.explain(*args)
    assert_trees_close(derivatives(kernel, args, 1), derivatives(nested_vmaps(term, "i, j -> i"), args, 1))


# Each signature has the leading axes of its two clouds.
SIGNATURES = {
    "i, j, _ -> i": ((11,), (19,)),
    "i, j, _ -> j": ((5,), (17,)),
    "b i, j b, _ -> i b": ((2, 9), (7, 2)),
    "i, j, _ ->": ((6,), (10,)),
    "i j, j, _ -> i": ((4, 9), (9,)),
}
REDUCTIONS = ["softmax", dn.smallest(3), "logsumexp", "sum", "min", "max", "prod", "argmin", "argmax"]


def random_term(rng, reduce):
    first, second = (OPERATIONS[name] for name in rng.sample(sorted(OPERATIONS), 2))
    third = rng.choice([jnp.sin, jnp.tanh, jax.nn.softplus, jax.nn.relu, jnp.flip])
    join, shape = rng.choice([jnp.subtract, jnp.multiply]), rng.choice(["scalar", "vector", "matrix", "pytree"])

    def term(x, y, parameters):
        mixed = join(first(x["point"]) * parameters[1], y)
        v = third(second(mixed) + parameters[0]) * x["weight"] + mixed / 7  # The last addend prevents ties.
        v = 1 + jnp.tanh(v / 9) / 9 if reduce == "prod" else v
        result = {"scalar": v.sum(), "vector": v, "matrix": v.reshape(2, 2), "pytree": {"a": v[0], "b": (v[1:],)}}
        return (mixed.sum(), result[shape]) if reduce == "softmax" else result[shape]

    return term


@pytest.mark.parametrize("number", range(PROGRAMS))
def test_random_terms_to_second_order(number, backend):
    seed = 3 * number + ["cpu", "xla", "cuda"].index(backend)
    rng, values, reduce = random.Random(seed), np.random.default_rng(seed), REDUCTIONS[(seed + seed // 9) % 9]
    needs_one_index = reduce in (dn.smallest(3), "argmin", "argmax")
    signature = rng.choice([each for each in SIGNATURES if not (needs_one_index and each.endswith("->"))])
    (rows, columns), term = SIGNATURES[signature], random_term(rng, reduce)
    x = {"point": values.normal(0, 0.6, (*rows, 4)), "weight": values.random(rows)}
    args = x, values.normal(0, 0.6, (*columns, 4)), (values.random(4), np.float64(0.8))
    found = derivatives(dn.map_reduce(term, signature, reduce, backend), args)
    assert_trees_close(found, derivatives(nested_vmaps(term, signature, reduce), args), 1e-9)


def test_a_varifold_and_a_small_network(backend):
    def term(x, y, network):
        (a, normal), (b, other), (w, bias, out) = x, y, network
        return jnp.exp(-jnp.sum((a - b) ** 2)) * (normal @ other) ** 2 + jax.nn.relu(w @ (a - b) + bias) @ out

    rng = np.random.default_rng(0)
    network = rng.normal(size=(20, 3)), rng.normal(size=20), rng.normal(size=20) / 9
    args = tuple(rng.normal(size=(2, 13, 3))), tuple(rng.normal(size=(2, 21, 3))), network
    kernel = dn.map_reduce(term, "i, j, _ -> i", backend=backend)
    assert f"back end    {backend}" in kernel.explain(*args)
    assert "since" not in kernel.explain(*args)
    assert_trees_close(derivatives(kernel, args, 1), derivatives(nested_vmaps(term, "i, j, _ -> i"), args, 1))


def test_a_custom_rule_holds_where_the_formula_has_no_derivative(backend):
    relu = dn.map_reduce(lambda x, y: jax.nn.relu(x - y), "i, j ->", backend=backend)
    assert jax.grad(relu)(jnp.zeros(2), jnp.zeros(3)).tolist() == [0, 0]


def sorted_gaps(x, y):
    return jnp.sort(x - y)[1:]


@pytest.mark.parametrize("reduce", REDUCTIONS, ids=str)
def test_a_term_that_the_compiler_lacks_runs_in_tiles(reduce, monkeypatch):
    monkeypatch.setattr("densor.frontends.python.tiled.TILE_ELEMENTS", 64)
    signature = "i, j ->" if reduce in ("logsumexp", "softmax", "sum") else "i, j -> i"
    term = (lambda x, y: (x @ y, sorted_gaps(x, y))) if reduce == "softmax" else sorted_gaps
    args = tuple(np.random.default_rng(0).normal(0, 0.6, (2, 9, 3)))
    kernel, reference = dn.map_reduce(term, signature, reduce), nested_vmaps(term, signature, reduce)
    assert "no native code for `sort`, at " in kernel.explain(*args)
    assert "test_terms.py" in kernel.explain(*args)
    expected = derivatives(reference, args, 1)
    assert_trees_close(derivatives(kernel, args, 1), expected)
    assert_trees_close(kernel(*args), expected[1])


def test_the_tiles_of_such_a_term_take_linear_memory_to_second_order():
    kernel, x = dn.map_reduce(sorted_gaps, "i, j -> i", "logsumexp"), jax.ShapeDtypeStruct((20_000, 3), np.float32)
    second = jax.grad(lambda x, y: jnp.sum(jax.grad(lambda x: jnp.sum(kernel(x, y) ** 2))(x) ** 2))
    assert jax.jit(second).lower(x, x).compile().memory_analysis().temp_size_in_bytes < 20_000**2 // 2


@jax.custom_vjp
def halved_gradient(v):
    return v


halved_gradient.defvjp(lambda v: (v, None), lambda _, g: (g / 2,))


@jax.custom_jvp
def with_sorting_rule(v):
    return v


with_sorting_rule.defjvp(lambda primals, tangents: (primals[0], jnp.sort(primals[0]) * tangents[0]))
LAYER = np.random.default_rng(0).normal(0, 0.3, (32, 32))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (halved_gradient, "`custom_vjp_call`"),
        (with_sorting_rule, "`sort`"),
        (lambda v: jnp.abs(v + 1j), "complex"),
        (lambda v: jnp.tanh(LAYER @ jnp.tanh(LAYER[:, :3] @ v)), "reused too often"),
        (lambda v: lax.fori_loop(0, 12, lambda _, u: u / jnp.sqrt(1 + u @ u) + v, v), "feed each other"),
    ],
)
def test_other_reasons_to_leave_a_term_to_xla(function, reason):
    def term(x, y):
        return jnp.sum(function(x - y) ** 2)

    args, kernel = tuple(np.random.default_rng(0).normal(size=(2, 5, 3))), dn.map_reduce(term, "i, j -> i")
    assert reason in kernel.explain(*args)
    assert_trees_close(derivatives(kernel, args, 1), derivatives(nested_vmaps(term, "i, j -> i"), args, 1))


def test_any_operation_on_a_single_point_leaves_the_term_native():
    def term(x, y, matrix):
        return jnp.exp(-jnp.sum((jnp.linalg.solve(matrix, jnp.sort(x)) - y) ** 2))

    args = *np.random.default_rng(0).normal(size=(2, 5, 3)), np.eye(3) + 0.2
    kernel = dn.map_reduce(term, "i, j, _ -> i")
    assert "xla" not in kernel.explain(*args)
    assert_trees_close(derivatives(kernel, args, 1), derivatives(nested_vmaps(term, "i, j, _ -> i"), args, 1))
