"""Densities that exercise the operations which `whole_loops` compiles as one native function.

XLA may abort on an operation that it cannot compile in this way, so these checks run in a separate process.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special, stats
from numpy.testing import assert_allclose

import densor as dn
from densor import whole_loops
from densor._common.pytrees import partition
from densor.mcmc import compilation
from densor.mcmc.adaptation import NO_ADAPTATION
from densor.mcmc.density import Density
from densor.mcmc.sampler import Sampler
from densor.mcmc.space import make_space

RANDOM = np.random.default_rng(0)
INSIDE, OUTSIDE = np.array([0, 0, 5, -1, -6, 2]), np.array([0, 6, 99, -7, 2, 2])
MANY = RANDOM.integers(6, size=30_000)
LARGE = RANDOM.normal(size=(300, 300)) / 17


def total(*arrays):
    """Sum the arrays with a different weight on each entry, so that an entry in the wrong place changes the result."""
    return sum(jnp.mean(jnp.sin(x).ravel() * np.cos(np.arange(x.size))) for x in arrays if x.size)


def in_mode(mode):
    def lookups(x, i):
        rows = jax.vmap(lambda row, j: row.at[j].add(x, mode=mode))(jnp.outer(x[:2], x), i + np.zeros((2, 1), int))
        return total(x.at[i].get(mode=mode, fill_value=0.5), x.at[i].set(x**2, mode=mode), rows)

    return lookups


def windows(x, i):
    table = jnp.outer(x, x + 1)
    slices = jax.vmap(lambda j: lax.dynamic_slice(x, (j,), (3,)))(i)
    counts = jnp.zeros(6, int).at[i].add(3) * jnp.zeros(6, bool).at[i].set(True)
    return total(table[i], table[:, i], table[i, i + 0], table.at[1:3, i].add(x[0]), slices, x * counts)


def functions(x):
    inverses = (lax.asin, lax.acos, lax.atan, lax.asinh, lax.atanh, lax.erfc)
    plain = special.digamma(lax.stop_gradient(x) + 2) * x, lax.acosh(x + 2.5), jnp.arctan2(x, x[0]), lax.lgamma(x - 3)
    return total(*(each(0.9 * x) for each in inverses), *plain, jnp.cumsum(x), jnp.cumsum(jnp.outer(x, LARGE[0]), 1))


def distributions(x, y, k):
    scale, probability = jnp.exp(x), jax.nn.sigmoid(x)
    return total(
        stats.t.logpdf(y, scale + 1, x, scale) + stats.norm.logcdf(y, x),
        stats.poisson.logpmf(k, scale) + stats.bernoulli.logpmf(k % 2, probability),
    )


def products(x, large, square):
    batch = square.reshape(4, 16, 16) * x[2]
    return total(large @ (large[0] * x[0]), (large[1] * x[1]) @ LARGE, square @ (square * x[3]), batch @ batch)


def control(x, i, flag):
    _, path = lax.scan(lambda carry, j: (jnp.tanh(carry + x[j]).at[j].add(1), carry), x, i)
    branch = lax.cond(flag, lambda: x[i], lambda: x) + lax.switch(i[1], [jnp.sin, jnp.zeros_like], x)
    return total(path, branch)


def reversals(x):
    for _ in range(5):
        x = jnp.sin(x + x[::-1] / 3)
    return total(x)


ODD_ARGUMENTS = (
    np.ones(3),
    np.zeros((0, 6)),
    np.array([True, False] * 3),
    np.int32(2),
    3,
    "name",
    None,
    jax.random.key(0),
)
WHOLE = {
    "clip": (in_mode("clip"), OUTSIDE),
    "fill": (in_mode("fill"), OUTSIDE),
    "promise_in_bounds": (in_mode("promise_in_bounds"), INSIDE),
    "windows": (windows, INSIDE),
    "functions": (functions,),
    "distributions": (distributions, np.linspace(0.1, 0.9, 6), np.arange(6)),
    "products": (products, LARGE, LARGE[:32, :32]),
    "control": (control, INSIDE, np.bool_(True)),
    "large constants": (lambda x: jnp.mean((x[MANY] - MANY) ** 2),),
    "odd arguments": (
        lambda x, _, empty, mask, k, n, *__: total(x * mask * k, x[:n]) + jnp.sum(empty @ x),
        *ODD_ARGUMENTS,
    ),
    "constant": (lambda x: 0.0,),
}
IN_PARTS = {
    "apply": (lambda x, data, i: total(x * data.at[i].apply(jnp.cos)), np.arange(6.0), INSIDE),
    "large product": (lambda x, large: total(large @ (large * x[0])), LARGE),
    "reversals": (reversals,),  # As one function, the code would grow fourfold with each reversal.
}


def compare(log_prob, *args, size=6, reference=None):
    """Check the value and the gradient, and return whether they came from one native function."""
    x, packed = np.float32(RANDOM.uniform(-1, 1, size)), partition(args)
    compile_whole, found = whole_loops.compile_whole, []
    sampler = Sampler(make_space("x", x, [x]), dn.mcmc.HMC(1, 1), NO_ADAPTATION)
    template, constants = Density(log_prob, sampler.space, args).split()
    compilation._compile.cache_clear()
    whole_loops.compile_whole = lambda *args: found.append(compile_whole(*args)) or found[0]
    try:
        point = compilation.CompiledSampler(sampler, template, constants, jax.devices("cpu")[0]).evaluate(x)
    finally:
        whole_loops.compile_whole = compile_whole
    value, gradient = jax.jit(jax.value_and_grad(lambda x, args: (reference or log_prob)(x, *args.combine())))(
        x, packed
    )
    assert_allclose(point.log_prob, value, rtol=1e-4, atol=1e-5)
    assert_allclose(point.gradient, gradient, rtol=1e-4, atol=1e-5)
    return found[0] is not None


def check_densities():
    for name, case in {**WHOLE, **IN_PARTS}.items():
        print(name, flush=True)
        assert compare(*case) == (name in WHOLE)
    assert compare(lambda x: total(x[np.zeros(2, int)], jnp.cumsum(x)), size=1)
    # JAX clamps an index that is out of range, but drops its gradient. Here the gradient is that of the value.
    assert compare(lambda x, i: total(x[i]), OUTSIDE, reference=lambda x, i: total(x.at[i].get(mode="clip")))


def check_with_libraries():
    """Check loops inside a user's program, such as a solve, where XLA hands larger matrix products to libraries."""
    for left, right in [
        ((7, 7), (7, 7)),
        ((8, 8), (8, 8)),
        ((3, 3), (3, 8)),
        ((2, 8, 8), (2, 8, 2)),
        ((32, 32), (32,)),
    ]:
        print(left, right, flush=True)

        def function(a, b):
            return lax.fori_loop(0, 3, lambda _, b: jnp.tanh(jnp.cumsum(a @ b, 0)[np.arange(len(b)) // 2]), b)

        a, b = (np.float32(RANDOM.normal(size=shape)) / 8 for shape in (left, right))
        assert_allclose(jax.jit(whole_loops.one_function(function))(a, b), jax.jit(function)(a, b), atol=1e-5)
    turns = np.kron(np.eye(4), [[0, 1], [-1, 0]])
    end = dn.ode.solve(lambda t, y, a: a @ y, np.eye(8), 0.0, np.pi, turns, rtol=1e-5, atol=1e-5).ys[-1]
    assert_allclose(end, -np.eye(8), atol=1e-3)
