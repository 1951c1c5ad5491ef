"""Native code behaves well in a process: with threads, with garbage collection, and with no tools installed."""

import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import scipy.special
from helpers import CLOUD, on_cpu, run_python

import densor as dn


def cloud_case(n):
    rng = np.random.default_rng(n)
    x, y, g = (rng.standard_normal(shape, np.float32) for shape in ((n, 3), (700, 3), 700))
    return (x, y, g), scipy.special.logsumexp(g - np.sum((x[:, None].astype(float) - y) ** 2, -1), axis=1)


@on_cpu()
def test_threads_compile_and_call_at_once():
    shared = dn.define(CLOUD, backend="cpu")

    def work(number):
        args, expected = cloud_case(600 + number % 3)
        kernel = shared if number % 2 else dn.define(CLOUD, backend="cpu")
        results = {np.asarray(kernel(*args)).tobytes() for _ in range(40)}
        np.testing.assert_allclose(np.frombuffer(results.pop(), np.float32), expected, atol=1e-5)
        return len(results)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [0] * 8


@on_cpu()
def test_code_outlives_its_kernel():
    args, expected = cloud_case(50)
    kernel = dn.define(CLOUD, backend="cpu")
    compiled, alive = jax.jit(kernel).lower(*args).compile(), weakref.ref(kernel)
    del kernel
    jax.clear_caches()
    gc.collect()
    assert alive() is None
    np.testing.assert_allclose(compiled(*args), expected, atol=1e-5)


def test_a_kernel_pickles():
    args, expected = cloud_case(50)
    kernel = pickle.loads(pickle.dumps(dn.define(CLOUD, backend="xla")))
    assert kernel.backend == "xla"
    np.testing.assert_allclose(kernel(*args), expected, atol=1e-5)


def test_results_pickle_and_open_in_another_process():
    results = dn.define("def f(float a) -> (low, lambda) { low = a - 1  lambda = a + 1 }", backend="xla")(2.0)
    copy = pickle.loads(data := pickle.dumps(results))
    assert jax.tree.structure(copy) == jax.tree.structure(results)
    assert copy == (1, 3)
    assert run_python(f"import pickle; r = pickle.loads({data!r}); print(r.low, r[1])").split() == ["1.0", "3.0"]


DIGEST = """
import hashlib, os
if {cores} and hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:{cores}])
import jax, numpy as np, densor as dn
jax.config.update("jax_num_cpu_devices", {devices})  # XLA's pool has at least this many threads
kernel = dn.define('''def f(float(N, M) x, int(N, M) bins) -> (total, rows, columns, gram, small, float(M) h) {{
    total +=! x(i, j)
    rows(i) logsumexp=! x(i, j)
    columns(j) +=! x(i, j) * x(i, j)
    gram(j, k) +=! x(i, j) * x(i, k)
    small(i, j) = x(i, j) * 1e-38
    h(bins(i, j)) +=! x(i, j)
}}''')
rng = np.random.default_rng(0)
for result in kernel(rng.standard_normal((30_011, 131), np.float32), rng.integers(131, size=(30_011, 131))):
    print(hashlib.sha256(np.asarray(result)).hexdigest())
"""


def test_results_do_not_depend_on_the_number_of_threads():
    one, many = (run_python(DIGEST.format(cores=c, devices=d), JAX_PLATFORMS="cpu") for c, d in ((1, 1), (0, 7)))
    assert one.split() == many.split()
    assert len(one.split()) == 6


def test_no_c_compiler_and_no_python_on_the_path():
    output = run_python(
        """
import sys, densor as dn
assert "jax" not in sys.modules
import jax, numpy as np
before = dict(jax.config.values)
gradient = jax.jit(jax.grad(dn.define("def f(float(N) x) -> s { s logsumexp=! x(i) }", backend="cpu")))
text = gradient.lower(np.zeros(4)).as_text()
print(gradient(np.zeros(4)).tolist(), text.count("custom_call @densor_"), "callback" in text)
assert all(jax.config.values[name] == value for name, value in before.items())
""",
        PATH="",
        JAX_PLATFORMS="cpu",
    )
    assert output.strip() == "[0.25, 0.25, 0.25, 0.25] 2 False"


@on_cpu()
def test_offsets_beyond_32_bits():
    """Untouched pages of zeros cost no memory, and XLA uses an aligned array in place."""
    size = (1 << 32) + 4096
    raw = np.zeros(size + 64, np.uint8)
    big = raw[-raw.ctypes.data % 64 :][:size].reshape(-1, 4096)
    big[-1, :40], big[1 << 19, :40] = np.arange(40), 100
    kernel = dn.define(
        """def f(uint8(N, M) a, int(K) rows) -> (gathered, strided, column) {
            gathered(k) = a(rows(k), k) where k in 0:K
            strided(j) +=! a(524288 * i, j) + 0 where j in 0:40
            column(i) = a(65536 * i, 7)
        }""",
        backend="cpu",
    )
    found = kernel(jax.device_put(big, jax.devices("cpu")[0], may_alias=True), np.full(40, len(big) - 1))
    assert found.gathered.tolist() == list(range(40))
    assert found.strided.tolist() == list(range(100, 140))
    assert found.column.tolist() == [0] * 8 + [100] + [0] * 7 + [7]
