"""The report of `Kernel.explain`, and the checks of the arguments of `define`."""

import jax
import numpy as np
import pytest
from helpers import CLOUD

import densor as dn
from densor.llvm.target import host

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="explains what runs on a CPU")


def shapes(*dims):
    return [jax.ShapeDtypeStruct(shape, np.float32) for shape in dims]


ARGS = shapes((4000, 3), (5000, 3), (5000,))


def test_the_report_has_ranges_shapes_back_end_schedule_and_memory():
    text = dn.define(CLOUD).explain(*ARGS)
    for part in ["i in 0:4000, j in 0:5000, c in 0:3", "out: float32(4000,)", f"cpu ({host().name})", "vectors of"]:
        assert part in text
    assert "fused: its readers recompute it" in text
    assert "scratch memory: 0 B of stored temporaries" in text
    assert "@stage0" not in text


def test_ir_and_assembly_on_request():
    kernel = dn.define(CLOUD)
    assert "out(i) logsumexp=! g(j) - " in kernel.explain(*ARGS, ir=True)
    assert "define internal void @stage0" in kernel.explain(*ARGS, ir=True)
    assert "stage0:" in kernel.explain(*ARGS, assembly=True)


def test_a_parameter_may_be_called_ir():
    assert "ir: float32(3,)" in dn.define("def f(float(N) ir) -> s { s +=! ir(i) }").explain(ir=np.ones(3))


def test_stored_temporaries_and_builtins_without_native_code_are_named():
    kernel = dn.define("def f(float(N, M) x) -> y { m(i) max=! x(i, j) y(i, j) = tgamma(x(i, j) - m(i)) }")
    text = kernel.explain(*shapes((256, 9)))
    assert "1 KiB of stored temporaries" in text
    assert "xla, since there is no native code for tgamma" in text


@pytest.mark.parametrize(
    ("body", "shape", "vector"),
    [
        ("o(i) +=! x(i, j)", (4000, 4000), "j"),
        ("o(j) +=! x(i, j)", (4000, 4000), "j"),
        ("o(i) +=! x(i, j) * x(i, j)", (4_000_000, 3), "i"),
        ("o(j) +=! x(i, j)", (4_000_000, 3), "i"),
        ("o +=! x(i, j)", (4000, 4000), "i*j"),
    ],
)
def test_any_reduction_is_vectorised_and_split_among_threads(body, shape, vector):
    text = dn.define(f"def f(float(N, M) x) -> o {{ {body} }}").explain(*shapes(shape))
    assert f"vectors of {host().vector_bytes // 4} along {vector};" in text
    assert "threads run" in text


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"source": b"def"}, TypeError, "source"),
        ({"source": CLOUD, "name": 3}, TypeError, "name"),
        ({"source": CLOUD, "backend": "gpu"}, ValueError, "`backend` must be one of"),
    ],
)
def test_a_bad_argument_of_define_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        dn.define(**arguments)


def test_a_chain_of_matrix_products_is_stored():
    kernel = dn.define("""def f(float(N) x) -> o {
        a(i, j) = exp(-pow(x(i) - x(j), 2))
        b(i, j) +=! a(i, k) * a(k, j)
        c(i, j) +=! b(i, k) * b(k, j)
        o +=! c(i, j)
    }""")
    assert kernel.explain(*shapes((300,))).count("storage     stored") == 1
