"""Every CPU schedule is right on every target, and none touches memory outside its arrays.

The scheduler's choice is made random here, and its limits small, so that small inputs reach all of its loops. Set
DENSOR_TEST_SCHEDULES to try more schedules.
"""

import os
import random
import re

import jax
import numpy as np
import pytest
from fences import fenced_kernels
from helpers import CLOUD
from numpy.lib.stride_tricks import sliding_window_view as windows
from programs import check_program
from programs.statements import PROGRAMS, check_statement, padded

import densor as dn
from densor.frontends.text import kernel as kernel_module
from densor.kernels.backends.cpu import schedule, scheduler
from densor.llvm import target
from densor.runtime import cpu_jit

ATTEMPTS = int(os.environ.get("DENSOR_TEST_SCHEDULES", "1"))
X86 = "x86_64-unknown-linux-gnu"
TARGETS = {
    "AVX-512": target.make_target(X86, "x86-64-v4", "+avx512f,+avx512vl,+avx512dq,+avx512bw,+avx2,+fma"),
    "AVX2": target.make_target(X86, "x86-64-v3", "+avx2,+fma"),
    "SSE2": target.make_target(X86, "x86-64", ""),
    "NEON": target.make_target("aarch64-unknown-linux-gnu", "generic", "+neon"),
}
HOST = target.host()


def runnable(name):
    """Return the named target. If this processor lacks it, return the host with that target's vectors and registers."""
    wanted = TARGETS[name]
    if HOST.is_x86 and wanted.is_x86 and wanted.vector_bytes <= HOST.vector_bytes:
        return wanted._replace(triple=HOST.triple)
    return HOST._replace(name=name, vector_bytes=wanted.vector_bytes, registers=wanted.registers)


@pytest.fixture
def shuffled(monkeypatch, request):
    """Make schedules random, and run kernels between guard pages. The fixture's value is the random generator."""
    assert cpu_jit.unavailable_reason() is None
    rng = random.Random(request.node.name)
    monkeypatch.setattr(scheduler._Layout, "_cost", lambda *_: rng.uniform(1, 2) * 8 * schedule.TASK_COST)
    monkeypatch.setattr(scheduler._Layout, "_chunk_limit", lambda *_: rng.choice([2, 5, 64]))
    monkeypatch.setattr(scheduler.cost_model, "CACHED_BYTES", 64)
    monkeypatch.setattr("densor.kernels.backends.cpu.scatter.tasks_for", lambda cost: 4)
    monkeypatch.setattr(target, "host", lambda: runnable(request.getfixturevalue("name")))
    with jax.default_device(jax.devices("cpu")[0]), fenced_kernels(monkeypatch, request.node.name):
        yield rng


@pytest.mark.parametrize("attempt", range(ATTEMPTS))
@pytest.mark.parametrize("name", ["AVX-512", "AVX2", "SSE2"])
@pytest.mark.parametrize("body", PROGRAMS)
def test_any_schedule_agrees_with_numpy(body, name, attempt, shuffled, x64):
    check_statement(body, "cpu", shuffled)


@pytest.mark.parametrize("name", ["AVX-512", "AVX2"])
def test_masked_loads_wider_than_a_register_stay_masked(name, shuffled, x64):
    body = "o(i, x) logsumexp=! x + t >= 2 && x + t < K + 2 ? a(i, x + t - 2) : -9 where x in 0:K, t in 0:5"
    for rows in range(64, 76):
        for declared, dtype in (("double", np.float64), ("int64", np.int64)):
            a = np.arange(2 * rows, dtype=dtype).reshape(rows, 2) % 7
            found = dn.define(f"def f({declared}(I, K) a, float32 s) -> o {{ {body} }}", backend="cpu")(a, 0)
            np.testing.assert_allclose(found, np.logaddexp.reduce(windows(padded(a), 5, axis=1), axis=2), atol=1e-5)


@pytest.mark.parametrize("name", ["AVX-512"])
def test_a_large_stack_frame(name, shuffled, monkeypatch, x64):
    def cost(layout, plan, blocks):
        return (8 if list(blocks.values()) == [8, 8] and plan.vector.name == "j" else 99) * schedule.TASK_COST

    monkeypatch.setattr(scheduler._Layout, "_cost", cost)
    monkeypatch.setattr(scheduler._Layout, "_chunk_limit", lambda *_: 5)
    d = np.random.default_rng(0).normal(size=(67, 257))
    kernel = dn.define("def f(float(N, M) d, float(M) g) -> o { o(i) logsumexp=! g(j) - d(i, j) }", backend="cpu")
    np.testing.assert_allclose(jax.vjp(kernel, d, d[0])[0], np.logaddexp.reduce(d[0] - d, axis=1))


@pytest.mark.parametrize("attempt", range(4 * ATTEMPTS))
@pytest.mark.parametrize("name", ["AVX-512", "AVX2", "SSE2"])
def test_terms_that_underflow_are_the_only_ones_left_out(name, attempt, shuffled, x64):
    """The points are far apart on a line, so most weights are 0 and the ends of most chunks are trimmed."""
    kernel = dn.define(
        """def f(float(N, C) x, float(M, C) y, float(M) g) -> (lse, total) {
            d(i, j) +=! (x(i, c) - y(j, c)) * (x(i, c) - y(j, c))
            lse(i) logsumexp=! g(j) - d(i, j)
            total(i) +=! exp(g(j) - d(i, j))
        }""",
        backend="cpu",
    )
    rng, (n, m), c = np.random.default_rng(attempt), shuffled.sample([67, 130, 257], 2), shuffled.choice([3, 17])
    x, y = (np.linspace(0, 200 / c**0.5, size)[:, None] + rng.uniform(-1, 1, (size, c)) for size in (n, m))
    g = np.where(rng.random(m) < 0.2, -np.inf, rng.normal(size=m))
    terms = g - np.sum((x[:, None] - y) ** 2, -1)
    lse = np.logaddexp.reduce(terms, axis=1)
    found, pull = jax.vjp(lambda g: kernel(x, y, g), g)
    np.testing.assert_allclose(found.lse, lse, rtol=0, atol=1e-12)
    np.testing.assert_allclose(found.total, np.exp(lse), rtol=1e-12)
    expected = np.exp(terms - lse[:, None]).sum(0)
    np.testing.assert_allclose(pull(type(found)(np.ones(n), np.zeros(n)))[0], expected, rtol=1e-11)
    g[shuffled.choice([0, m - 1])] = np.nan
    assert np.isnan(kernel(x, y, g)).all()


@pytest.mark.parametrize("attempt", range(3 * ATTEMPTS))
@pytest.mark.parametrize("name", ["AVX-512", "AVX2", "SSE2"])
def test_random_programs_with_any_schedule(name, attempt, shuffled, monkeypatch):
    # Nothing is traced between fences. Only the first call checks for out-of-range indices, so later calls run on them.
    checks = [kernel_module._verify]
    monkeypatch.setattr(kernel_module, "_verify", lambda *args: checks and checks.pop()(*args))
    check_program(1000 + shuffled.randrange(10_000), "cpu", derivatives=attempt % 3 == 0, second=False, batches=False)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("AVX-512", r"vfmadd\w+ps.*zmm"),
        ("AVX2", r"vfmadd\w+ps.*ymm"),
        ("SSE2", r"\smulps"),
        ("NEON", r"fmla\s+v\d+\.4s"),
    ],
)
def test_each_target_compiles_to_its_vectors(name, pattern, monkeypatch):
    assert cpu_jit.unavailable_reason() is None
    monkeypatch.setattr(target, "host", lambda: TARGETS[name])
    more = """s(i) max=! pow(sin(out(i)), erf(g(j))) n(i) argmin=! tanh(x(i, c)) h(j) = g(j) h(n(i)) += log1p(s(i)) }"""
    kernel = dn.define(CLOUD.replace("(out)", "(out, h)").replace("}", more), backend="cpu")
    args = [jax.device_put(np.zeros(shape, np.float32), jax.devices("cpu")[0]) for shape in ((999, 3), (99, 3), 99)]
    text = kernel.explain(*args, assembly=True)
    assert f"cpu ({name})" in text
    assert re.search(pattern, text)
