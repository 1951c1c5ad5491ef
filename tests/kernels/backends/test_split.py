"""Kernels on sharded arrays give the values of one device, and each of eight devices computes its share of terms."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import CLOUD, CONV, counted_terms, on_cpu, run_python
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import densor as dn

KINDS = [AxisType.Auto, AxisType.Explicit]
ROWS, COLUMNS, BOTH = (P("d"), P(), P()), (P(), P("d"), P("d")), (P("d"),) * 3
cloud = dn.define(CLOUD)


@pytest.fixture(autouse=True)
def _eight_devices(quick_compiles):
    with on_cpu():
        yield


def mesh_of(kind=AxisType.Auto, **sizes):
    sizes = sizes or {"d": 8}
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes), devices=jax.devices("cpu"))


def random(*shapes):
    rng = np.random.default_rng(0)
    return [rng.random(shape, np.float32) for shape in shapes]


def placed(args, specs, mesh):
    return [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(args, specs, strict=True)]


def with_gradient(function, argnums=(0, 1)):
    def loss(*args):
        result = function(*args)
        first = jax.tree.leaves(result)[0]
        return jnp.sum(first * np.cos(np.arange(first.size, dtype=np.float32)).reshape(first.shape)), result

    return jax.grad(loss, argnums, has_aux=True)


def check(function, args, specs, mesh=None, eighths=1.2, tolerance=1e-5):
    """Compare the values and the terms with those of one device, and return the names of the program's collectives."""
    mesh = mesh or mesh_of()
    with counted_terms() as alone:
        wanted = jax.jit(lambda *args: function(*args))(*args)
    with counted_terms() as divided, jax.set_mesh(mesh):
        args = placed(args, specs, mesh)
        compiled = jax.jit(lambda *args: function(*args)).lower(*args).compile()
        found = compiled(*args)
    for a, b in zip(*(jax.tree.leaves(jax.device_get(each)) for each in (found, wanted)), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, strict=True)
    assert eighths is None or 0 < sum(divided) <= eighths / 8 * sum(alone)
    return set(re.findall(r" (all-[a-z-]+|collective-[a-z]+)\(", compiled.as_text()))


CLOUDS = random((64, 2), (48, 2), 48)


@pytest.mark.parametrize(("specs", "collectives"), [(ROWS, set()), (COLUMNS, {"all-reduce"}), (BOTH, {"all-gather"})])
def test_what_the_devices_exchange(specs, collectives):
    assert check(cloud, CLOUDS, specs) == collectives


@pytest.mark.parametrize(("kind", "specs"), [*zip(KINDS * 2, [ROWS, COLUMNS, BOTH, BOTH], strict=True)])
def test_gradients(kind, specs):
    check(with_gradient(cloud, (0, 1, 2)), CLOUDS, specs, mesh_of(kind))


def test_second_derivatives():
    gradient = jax.grad(lambda x, y, g: jnp.sum(cloud(x, y, g) ** 2))
    check(lambda *args: jax.jvp(gradient, args, args)[1], CLOUDS, COLUMNS, mesh_of(AxisType.Explicit))


@pytest.mark.parametrize("kind", KINDS)
def test_vmap_over_a_sharded_batch(kind):
    batched = jax.vmap(with_gradient(cloud, 0), (0, None, 0))
    collectives = check(batched, random((8, 5, 2), (7, 2), (8, 7)), (P("d"), P(), P("d")), mesh_of(kind))
    assert kind == AxisType.Explicit or not collectives


@pytest.mark.parametrize("specs", [(P("b"), P("a"), P("a")), (P(("b", "a")), P("a"), P()), (P(), P("b"), P())])
def test_a_mesh_with_two_axes(specs):
    check(cloud, random((256, 2), (256, 2), 256), specs, mesh_of(a=2, b=4))


def awkward_terms():
    """Return rows with ties within and between devices, infinities, NaN, and terms that swallow a logarithm."""
    (terms,) = random((10, 320))
    terms += 0.5
    terms[1, [3, 5]], terms[1, [9, 10]] = 2, -1
    terms[2, [3, 50]], terms[2, [20, 60]] = 2, -1
    terms[3], terms[4], terms[5, :280] = -np.inf, np.inf, -np.inf
    terms[6, [20, 41]], terms[7, 33], terms[8, 7] = np.nan, np.inf, 0
    terms[9, [1, 2, 40]] = 1e8
    return terms


@pytest.mark.parametrize("reduce", ["sum", "prod", "min", "max", "logsumexp", "argmin", "argmax", dn.smallest(3)])
def test_each_reduction_merges(reduce, monkeypatch):
    monkeypatch.setattr("densor.kernels.rules.tangent.MIN_WINNER_TERMS", 0)
    kernel = dn.map_reduce(lambda term: term, "i j -> i", reduce)
    is_position = reduce in ("argmin", "argmax")
    function = kernel if is_position or reduce == "sum" else with_gradient(kernel, 0)
    # An argmin or an argmax has a second pass, which runs only on a device that meets a tie.
    check(function, [awkward_terms()], [P(None, "d")], eighths=2 if is_position else 1.2)


def test_an_argmax_of_integers():
    terms = np.random.default_rng(0).integers(0, 20, (4, 64), np.int32)
    check(dn.map_reduce(lambda term: term, "i j -> i", "argmax"), [terms], [P(None, "d")], eighths=2)


def test_softmax_merges_with_a_device_that_has_only_masked_terms(backend):
    kernel = dn.map_reduce(lambda x, y, g: (g - jnp.sum((x - y) ** 2), y), "i, j, j -> i", "softmax", backend)
    x, y, g = random((5, 2), (48, 2), 48)
    g[:6] = -np.inf
    function = with_gradient(kernel) if backend == "cpu" else kernel
    check(function, (x, y, 50 * g), COLUMNS, mesh_of(AxisType.Explicit), 1.2 if backend == "cpu" else None)


def test_one_array_on_both_sides_and_indices_as_numbers():
    kernel = dn.define(
        "def f(float(N) x, float(N) w) -> o { o(i) +=! i != j ? w(j) * exp(x(i) - x(j)) / (64 + i) : 0 }"
    )
    check(with_gradient(kernel), random(128, 128), (P(), P("d")))


def test_a_scatter():
    kernel = dn.define("def f(float(N) x, int(N) at) -> (float(5) h) { h(at(i)) +=! x(i) * x(i) }")
    check(with_gradient(kernel, 0), (*random(64), np.arange(64, dtype=np.int32) % 5), (P("d"), P("d")))


def test_a_large_kernel_is_divided_even_if_its_operands_were_gathered():
    """An explicitly sharded array is gathered before its tanh is taken, and 203 rows do not divide evenly."""
    kernel = dn.map_reduce(lambda x, y: jnp.exp(-jnp.sum((x - jnp.tanh(y)) ** 2)), "i, j -> i")
    check(with_gradient(kernel), random((203, 2), (160, 2)), (P(), P("d")), mesh_of(AxisType.Explicit))


def test_wide_distances_round_as_on_one_device():
    """The gradient of this minimum finds its terms by comparing them with the result, since they tie."""
    kernel = dn.map_reduce(lambda x, y: jnp.sum((x - y) ** 2), "i, j -> i", "min")
    x, y = random((512, 16), (256, 16))
    check(with_gradient(kernel, 0), (x, np.concatenate([y, y])), (P(), P("d")))


def test_what_cannot_be_cut_is_gathered():
    check(dn.define(CONV), random(16, 31), (P("d"), P()), eighths=8)
    fewer_than_k = dn.map_reduce(lambda x: x, "j ->", dn.smallest(3))
    check(fewer_than_k, random(16), [P("d")], eighths=8)


def test_a_program_with_no_sharded_array_gets_no_collective():
    assert not check(cloud, random((256, 2), (256, 2), 256), (P(),) * 3, eighths=8)


def test_two_meshes_and_a_shard_map_in_one_program():
    mesh, other = mesh_of(), mesh_of(a=2, b=4)
    args = [*placed(CLOUDS[:1], [P("d")], mesh), *placed(CLOUDS[1:], [P("b"), P()], other)]
    local = jax.shard_map(cloud, mesh=mesh, in_specs=ROWS, out_specs=P("d"))
    for found in jax.jit(lambda *args: (cloud(*args), local(*args)))(*args):
        np.testing.assert_allclose(found, cloud(*CLOUDS), 1e-5)


def test_one_jaxpr_inside_and_outside_a_shard_map():
    mesh, traced = mesh_of(), jax.make_jaxpr(cloud)(*CLOUDS)

    def replay(*args):
        return jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *args)[0]

    local = jax.shard_map(replay, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    for found in jax.jit(lambda *args: (replay(*args), local(*args)))(*placed(CLOUDS, BOTH, mesh)):
        np.testing.assert_allclose(found, cloud(*CLOUDS), 1e-5)


def test_export_and_float64_that_is_compiled_later():
    args = placed(CLOUDS, COLUMNS, mesh_of())
    np.testing.assert_allclose(jax.export.export(jax.jit(cloud))(*args).call(*args), cloud(*CLOUDS), 1e-5)
    with jax.enable_x64(True):
        args = [x.astype(np.float64) for x in args]
        lowered = jax.jit(cloud).lower(*args)
    compiled = lowered.compile()
    with jax.enable_x64(True):
        np.testing.assert_allclose(compiled(*args), cloud(*jax.device_get(args)), 1e-14)


def test_the_persistent_cache_does_not_confuse_two_kernels(tmp_path):
    code = """
import jax, numpy as np, densor as dn
x = jax.device_put(np.full(4, 3.0, np.float32), jax.NamedSharding(jax.make_mesh((2,), "d"), jax.P("d")))
print(*(dn.define(f"def f(float(N) x) -> o {{ o +=! x(i) {op} x(i) }}")(x) for op in "+*"))"""
    settings = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": "1",
    }
    assert run_python(code, **settings).split() == ["24.0", "36.0"]
