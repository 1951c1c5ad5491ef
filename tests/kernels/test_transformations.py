"""Kernels under JAX's transformations, against the same formulas in jax.numpy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import CLOUD, CONV, or_one, room_for_tiles
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import densor as dn
from densor._common.arguments import default_devices

pytestmark = pytest.mark.usefixtures("x64")


def plain(x, y, g):
    return jax.nn.logsumexp(g - jnp.sum((x[:, None] - y) ** 2, -1), axis=1)


def inputs(n=24, m=37):
    rng = np.random.default_rng(0)
    return tuple(jnp.asarray(rng.standard_normal(shape)) for shape in ((n, 2), (m, 2), m))


def loss(f):
    return lambda *args: jnp.sum(f(*args) ** 2)


def along(f):
    return lambda *args: jax.jvp(f, args, tuple(map(jnp.cos, args)))[1]


def scanned(f):
    return lambda x, y, g: jax.lax.scan(lambda x, _: (x + 0.1 * f(x, y, g)[:, None], None), x, length=3)[0]


def looped(f):
    def step(state):
        return state[0] + 1, state[1] + 0.1 * f(*state[1:])[:, None], *state[2:]

    return lambda *args: jax.lax.while_loop(lambda state: state[0] < 2, step, (0, *args))[1]


def assert_same(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-10, atol=1e-10 * np.max(np.abs(b)))


ALL = (0, 1, 2)
TRANSFORMATIONS = {
    "eager grad": lambda f: jax.grad(loss(f), ALL),
    "jacfwd": lambda f: jax.jit(jax.jacfwd(f, ALL)),
    "jacrev": lambda f: jax.jit(jax.jacrev(f, ALL)),
    "hessian": lambda f: jax.jit(jax.hessian(loss(f), (0, 2))),
    "grad of grad": lambda f: jax.jit(jax.grad(loss(jax.grad(loss(f))), ALL)),
    "third order": lambda f: jax.jit(jax.grad(along(along(loss(f))), 2)),
    "scan": lambda f: jax.grad(loss(scanned(f)), ALL),
    "while": lambda f: along(looped(f)),
    "checkpoint": lambda f: jax.jit(jax.grad(loss(jax.checkpoint(f)), ALL)),
    "linearize": lambda f: lambda *args: jax.linearize(f, *args)[1](*args),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformation(name, backend):
    transform = TRANSFORMATIONS[name]
    assert_same(transform(dn.define(CLOUD, backend=backend))(*inputs()), transform(plain)(*inputs()))


@pytest.mark.parametrize(
    "axes", [axes for axes in itertools.product((None, 0), (None, 1), (None, 1)) if any(a is not None for a in axes)]
)
def test_vmap_is_one_call(axes, backend):
    args = [x if axis is None else jnp.stack([x, 2 * x, x - 1], axis) for x, axis in zip(inputs(), axes, strict=True)]
    batched = jax.vmap(dn.define(CLOUD, backend=backend), axes)
    assert_same(batched(*args), jax.vmap(plain, axes)(*args))
    text = str(jax.make_jaxpr(batched)(*args))
    assert text.count("= comprehension[") == 1
    assert "scan" not in text
    assert "while" not in text


def test_vmap_of_gather_and_scatter(backend):
    kernel = dn.define("def f(float(N) u, int(M) a, int(M) b) -> (float(N) h) { h(a(i)) +=! u(b(i)) }", backend=backend)
    rng = np.random.default_rng(1)
    u, (a, b) = rng.standard_normal(9), rng.integers(9, size=(2, 4, 21))

    def per_example(f):
        return jax.vmap(jax.value_and_grad(loss(f)), (None, 0, 0))(u, a, b)

    assert_same(per_example(kernel), per_example(lambda u, a, b: jnp.zeros(9).at[a].add(jnp.asarray(u)[b])))


def test_linear_transpose(backend):
    kernel = dn.define("def f(float(N) u) -> d { d(i) = u(i + 1) - u(i) }", backend=backend)
    assert jax.linear_transpose(kernel, jnp.zeros(3))(jnp.array([1.0, 10.0]))[0].tolist() == [-1, -9, 10]


def test_without_jit_and_under_strict_settings(backend):
    args, kernel = inputs(5, 6), dn.define(CLOUD, backend=backend)
    expected = jax.grad(loss(plain))(*args)
    with jax.disable_jit(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_same(jax.grad(loss(kernel))(*args), expected)


def mesh(kind):
    return jax.make_mesh((or_one(4),), ("d",), axis_types=(kind,), devices=default_devices()[: or_one(4)])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_shard_map_with_default_checks(kind, backend):
    specs, kernel, devices = (P("d"), P(), P()), dn.define(CLOUD, backend=backend), mesh(kind)
    args = [jax.device_put(x, NamedSharding(devices, s)) for x, s in zip(inputs(600, 500), specs, strict=True)]
    expected = jax.grad(loss(plain), ALL)(*inputs(600, 500))
    with jax.set_mesh(devices):
        around = jax.shard_map(kernel, in_specs=specs, out_specs=P("d"))
        inside = jax.shard_map(jax.grad(loss(kernel), ALL), in_specs=specs, out_specs=specs)
        found = around(*args), jax.jit(jax.grad(loss(around), ALL))(*args), jax.jit(inside)(*args)
    assert_same(found, (plain(*inputs(600, 500)), expected, expected))


def test_an_argmin_under_an_explicit_mesh(backend):
    kernel = dn.define("def f(float(N, M) x) -> n { n(i) argmin=! x(i, j) }", backend=backend)
    x = np.random.default_rng(0).random((8, 5))
    with jax.set_mesh(mesh(AxisType.Explicit)):
        assert kernel(x).tolist() == x.argmin(1).tolist()


def test_shard_map_with_a_gradient_that_reads_no_array(backend):
    kernel = dn.define("def f(float(N) x) -> (s, t) { s +=! x(i) t(i) = i where exists x(i) }", backend=backend)
    f = jax.shard_map(lambda x: kernel(x).s * kernel(x).t, mesh=mesh(AxisType.Auto), in_specs=P("d"), out_specs=P("d"))
    assert jax.grad(lambda x: f(x).sum())(jnp.ones(3 * or_one(4))).tolist() == [3] * 3 * or_one(4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_inputs(kind, backend):
    kernel, devices = dn.define(CLOUD, backend=backend), mesh(kind)
    args = jax.device_put(inputs(24, 36), NamedSharding(devices, P("d")))
    assert_same(kernel(*args), plain(*inputs(24, 36)))
    with jax.set_mesh(devices):
        found = jax.jit(jax.grad(loss(kernel), ALL))(*args)
    assert_same(found, jax.grad(loss(plain), ALL)(*inputs(24, 36)))


@pytest.mark.parametrize("order", [0, 1, 2])
@pytest.mark.parametrize("source", [CONV, CLOUD])
def test_derivatives_need_linear_memory(source, order, backend):
    n = 20_000
    shapes = [(n,), (2 * n - 1,)] if source == CONV else [(n, 3), (n, 3), (n,)]
    f = dn.define(source, backend=backend)
    f = [f, jax.grad(loss(f), (0, 1)), along(jax.grad(loss(f), (0, 1)))][order]
    compiled = jax.jit(f).lower(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < n * n * 4 / 20 + room_for_tiles()


@pytest.mark.parametrize("platform", ["rocm", "tpu"])
def test_the_back_end_follows_the_platform(platform):
    args = [x.astype(jnp.float32) for x in inputs()]

    def lowered(backend, platform):
        traced = jax.jit(jax.grad(loss(dn.define(CLOUD, backend=backend)))).trace(*args)
        return traced.lower(lowering_platforms=(platform,)).as_text()

    assert "custom_call @densor_" in lowered("auto", "cpu")
    assert "custom_call" not in lowered("auto", platform)
    with pytest.raises(ValueError, match='backend="auto"'):
        lowered("cpu", platform)


@pytest.mark.parametrize("platforms", [None, ("cpu", "cuda")])
@pytest.mark.parametrize("name", ["auto", "xla"])
def test_export(name, platforms):
    with jax.enable_x64(False):
        args, kernel = [np.asarray(x, np.float32) for x in inputs(24, 300)], jax.jit(dn.define(CLOUD, backend=name))
        kernel(*args)  # What JAX caches for a call must not be used for the export.
        exported = jax.export.export(kernel, platforms=platforms)(*args)
        assert "custom_call" not in exported.mlir_module()
        np.testing.assert_allclose(exported.call(*args), plain(*args), rtol=1e-5)


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_export_of_generated_code_is_refused_with_advice(name):
    with pytest.raises(ValueError, match='Define the kernel with backend="xla"'):
        jax.export.export(jax.jit(dn.define(CLOUD, backend=name)), platforms=[name])(*inputs())
