"""`as_torch`: values and derivatives against PyTorch's own, and the safety of the memory that both sides share."""

import gc
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import compilations, on_cpu
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.testing import assert_close

import densor as dn
from densor._common.raising import raise_if
from densor.transport import Cloud

LARGE = 1 << 18  # A result with this many float32 elements is large enough to be shared.
torch.set_num_threads(1)  # PyTorch's threads wait for each other by spinning, which is slow beside other test workers.


@pytest.fixture(autouse=True)
def cpu(quick_compiles):
    with on_cpu():
        yield


@pytest.fixture(params=["plain", "jit"])
def wrap(request):
    """Provide `as_torch`, once as it is and once with the function jitted first."""
    return dn.as_torch if request.param == "plain" else lambda function: dn.as_torch(jax.jit(function))


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed), requires_grad=True)


@pytest.mark.parametrize(("wrap", "dtype"), [("plain", torch.float64), ("jit", torch.complex128)], indirect=["wrap"])
def test_gradcheck_and_gradgradcheck(wrap, dtype):
    f = wrap(lambda x, y: (x * y, x * x.conj()))
    inputs = normal(2, dtype=dtype), normal(2, dtype=dtype, seed=1)
    assert gradcheck(f, inputs, fast_mode=True)
    assert gradgradcheck(f, inputs, fast_mode=True)


def test_gradcheck_and_gradgradcheck_of_a_kernel():
    f = dn.as_torch(dn.define("def f(float(N) x, float(M) y) -> (out) { out(i) logsumexp=! x(i) * y(j) }"))
    inputs = normal(2, dtype=torch.float64), normal(3, dtype=torch.float64, seed=1)
    assert gradcheck(f, inputs)
    assert gradgradcheck(f, inputs)


def test_derivatives_of_higher_order(wrap):
    x = torch.tensor(2.0, requires_grad=True)
    y = wrap(lambda x: x**4)(x)
    for expected in (32, 48, 48, 24):
        (y,) = grad(y, x, create_graph=True)
        assert y.item() == expected


def test_pytrees_keywords_and_values_that_are_not_tensors():
    def function(p, mode, *, rows, mask, key, scale):
        assert mode == "sum" and type(scale) is int
        total = scale * jnp.where(mask, p["w"][0][rows] * p["b"], 0).sum()
        return {"total": total, "best": p["b"].argmax(), "host": np.arange(2.0), "key": key, "mode": mode, "none": None}

    w, b, key = normal(3), torch.tensor([1.0, 5.0]), jax.random.key(0)
    options = {"rows": torch.tensor([2, 0]), "mask": torch.tensor([False, True]), "key": key, "scale": 3}
    out = dn.as_torch(function)({"w": [w], "b": b}, "sum", **options)
    assert_close(out["total"], 15 * w[0])
    assert_close(grad(out["total"], w)[0], torch.tensor([15.0, 0, 0]))
    assert_close(out["best"], torch.tensor(1, dtype=torch.int32))
    assert_close(out["host"], torch.arange(2.0, dtype=torch.float64))
    assert not out["host"].requires_grad
    assert (out["key"], out["mode"], out["none"]) == (key, "sum", None)


def test_an_unused_result_adds_no_nan(wrap):
    x = torch.zeros(2, requires_grad=True)
    double, _ = wrap(lambda x: (2 * x, jnp.sqrt(x)))(x)
    assert grad(double.sum(), x)[0].tolist() == [2, 2]


def test_only_what_needs_a_gradient_is_differentiated():
    def opaque(x):
        return jax.pure_callback(np.square, jax.ShapeDtypeStruct(x.shape, x.dtype), x)  # This has no derivative.

    f, x, y = dn.as_torch(lambda x, y: x * opaque(y)), normal(2), normal(2, seed=1)
    assert_close(grad(f(x, y.detach()).sum(), x)[0], y**2)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not f(x, y).requires_grad


VIEWS = {
    "transposed": lambda z: z.real.contiguous().T,
    "strided": lambda z: z.real[:, ::2],
    "expanded": lambda z: z.real[:1].expand(4, 4),
    "misaligned": lambda z: z.real.flatten().clone()[1:],
    "conjugate": lambda z: z.conj(),
    "negative": lambda z: z.conj().imag[0, 0],
    "one column": lambda z: z.real.contiguous()[:1].T,
    "empty": lambda z: z.real[:0],
    "bfloat16": lambda z: z.real.bfloat16(),
    "float16": lambda z: z.real.half(),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_layouts_and_dtypes(view):
    z = normal(4, 4, dtype=torch.complex64)
    x, cotangent = view(z), view(z.detach().flip(0))
    y = dn.as_torch(lambda x: x + x)(x)
    assert_close(y, x + x)
    assert_close(grad(y, x, cotangent)[0], 2 * cotangent)


def test_a_cotangent_without_memory():
    x = normal(2)
    assert grad(dn.as_torch(jnp.sin)(x).sgn().sum(), x)[0].tolist() == [0, 0]


def test_float64_is_kept_also_when_the_backward_pass_is_on_another_thread(wrap):
    x = normal(2, dtype=torch.float64)
    y = wrap(jnp.sin)(x)
    with ThreadPoolExecutor(1) as pool:
        (slope,) = pool.submit(grad, y.sum(), x).result()
    assert_close((y, slope), (x.sin(), x.cos()), rtol=1e-14, atol=0)
    assert not jax.config.jax_enable_x64


def test_a_large_integer_is_not_truncated():
    f, big = dn.as_torch(lambda n: n + 1), torch.tensor(1 << 40)
    with pytest.raises(OverflowError, match="jax_enable_x64"):
        f(big)
    with jax.enable_x64(True):
        assert f(big) == big + 1


def test_inputs_and_large_results_are_not_copied():
    addresses = []

    def function(x, scale):
        fresh = x + 1
        addresses[:] = x.unsafe_buffer_pointer(), fresh.unsafe_buffer_pointer()
        return fresh, 2 * scale

    x = torch.ones(LARGE)
    for scale in (torch.ones(2), normal(2)):
        y, _ = dn.as_torch(function)(x, scale)
        assert addresses == [x.data_ptr(), y.data_ptr()]


@pytest.mark.parametrize("size", [2, LARGE])
def test_changing_a_result_in_place_changes_nothing_else(wrap, size):
    constant, shared, on_host = jnp.ones(size), jnp.ones(size), torch.ones(size).numpy()

    def function(x):
        y = jnp.exp(x)  # This result is also a residual.
        return x, y, y, jax.device_put(on_host), jax.device_put(shared, shared.device), constant

    x = torch.zeros(size, requires_grad=True)
    results = wrap(function)(x)
    for result in results:
        result.add_(1)
    assert [result[0].item() for result in results] == [1, 2, 2, 2, 2, 2]
    assert (x[0].item(), constant[0], shared[0], on_host[0]) == (0, 1, 1, 1)
    assert grad(results[1].sum(), x)[0][0] == 1


def test_a_gradient_does_not_share_the_memory_of_its_cotangent():
    x, cotangent = torch.zeros(LARGE, requires_grad=True), torch.ones(LARGE)
    dn.as_torch(lambda x: x)(x).backward(cotangent)
    x.grad.zero_()
    assert cotangent.all()


def test_changing_an_input_in_place(wrap):
    x, factor = torch.ones(LARGE, requires_grad=True), np.full(LARGE, 3, np.float32)
    f = wrap(lambda x, factor: x * x * factor)
    first, second = f(x, factor), f(x, factor)
    factor[:] = 0
    assert (grad(first.sum(), x)[0] == 6).all()
    with torch.no_grad():
        x.zero_()
    assert (second == 3).all()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.sum().backward()


def test_the_backward_pass_does_not_repeat_the_forward_pass(wrap):
    runs = []

    def function(x):
        jax.debug.callback(lambda: runs.append(1))
        return jnp.sin(x).sum()

    x = normal(2)
    y = wrap(function)(x)
    for _ in range(2):
        assert_close(grad(y, x, retain_graph=True)[0], x.cos())
    jax.effects_barrier()
    assert runs == [1]


def test_the_backward_pass_frees_the_residuals(wrap):
    def count():
        return sum(array.shape == (37,) for array in jax.live_arrays("cpu"))

    y = wrap(jnp.sin)(normal(37)).sum()
    assert count()
    y.backward()
    gc.collect(1)
    assert not count()


def test_hooks_that_replace_the_saved_tensors():
    x = normal(2)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        y = dn.as_torch(jnp.sin)(x)
    assert_close(grad(y.sum(), x)[0], x.cos())


def test_new_values_do_not_compile_again(wrap):
    def function(x, scale):
        return jnp.sin(scale * x).sum()

    def step(scale):
        x = normal(2)
        (slope,) = grad(f(x, scale=scale), x, create_graph=True)
        assert_close(grad(slope.sum(), x)[0], -(scale**2) * torch.sin(scale * x))

    f = wrap(function)
    with compilations() as first:
        step(2.0)
    with compilations() as later:
        step(3.0)
    assert first
    assert not later


def test_a_jitted_function_is_traced_once_and_keeps_its_static_arguments():
    traces = []

    @jax.jit(static_argnames=["count", "name"])
    def function(x, count=None, name="sum"):
        traces.append(count)
        return getattr(jnp, name)(x[:count])

    x = normal(3)
    for _ in range(2):
        assert grad(dn.as_torch(function)(x, count=2), x)[0].tolist() == [1, 1, 0]
        assert_close(dn.as_torch(function)(x, name="max"), x.max())
    assert traces == [2, None]


def test_a_plain_function_may_branch_on_values_and_read_variables_that_change():
    f, x = dn.as_torch(lambda x: scale * x * x if x > 0 else -x), torch.tensor(1.0, requires_grad=True)
    scale = 2
    first = f(x)
    scale = 3
    assert [grad(y, x, retain_graph=True)[0] for y in (first, f(x), f(-x))] == [4, 6, 1]
    with pytest.raises(RuntimeError, match="has changed since the forward pass"):
        grad(first, x, create_graph=True)


def test_what_cannot_get_a_derivative_is_refused():
    x = normal(2)
    with pytest.raises((RuntimeError, TypeError, BufferError), match="grad"):
        dn.as_torch(lambda y: y * jnp.asarray(x))(x)
    with pytest.raises(TypeError, match="to_dense"):
        dn.as_torch(jnp.sin)(x.to_sparse())
    with pytest.raises(RuntimeError, match="functorch"):
        torch.vmap(dn.as_torch(jnp.sin))(x)


def test_a_result_on_several_devices_is_gathered():
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:2], "rows"), jax.P("rows"))
    x = normal(2)
    y = dn.as_torch(lambda x: jnp.sin(jax.device_put(x, sharding)))(x)
    assert_close((y, grad(y.sum(), x)[0]), (x.sin(), x.cos()))


def test_a_transport_result_has_tensors_and_its_warnings_arrive():
    solve = dn.as_torch(lambda x, y: dn.transport.sinkhorn(Cloud(x), Cloud(y), epsilon=0.1))
    x, y = torch.tensor([[0.0], [4.0]], requires_grad=True), torch.tensor([[1.0], [6.0]])
    result = solve(x, y)
    assert result.converged
    assert_close(grad(result.cost, x)[0], x - y, rtol=0, atol=1e-2)
    with pytest.warns(dn.DensorWarning, match="finite"):
        solve(x * torch.nan, y)


def test_a_failed_check_raises_in_the_call():
    def function(x):
        return raise_if(x > 0, x, lambda x: dn.SolveError(f"It blew up at {x}."), x)

    x = torch.tensor(1.0, requires_grad=True)
    with pytest.raises(dn.SolveError, match="blew up at 1"):
        dn.as_torch(function)(x)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="blew up at 1"):
        dn.as_torch(jax.jit(function))(x)


def test_without_pytorch_the_module_loads_and_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    as_torch = runpy.run_path(dn.as_torch.__code__.co_filename)["as_torch"]
    with pytest.raises(ImportError, match="pip install torch"):
        as_torch(jnp.sin)


def test_a_closed_over_buffer_may_change_before_the_backward_pass():
    buffer, x = torch.ones(64), torch.ones(64, requires_grad=True)
    total = dn.as_torch(lambda x: (x * buffer.numpy()).sum() + x @ jax.dlpack.from_dlpack(buffer))(x)
    buffer.mul_(5)
    total.backward()
    assert (x.grad == 2).all()
