"""Products and convolutions that go to XLA's routines agree with the native code for the same program."""

import jax
import numpy as np
import pytest
from helpers import on_cpu

import densor as dn

CASES = [
    ("o(i, j) +=! a(i, k) * b(k, j)", (9, 5), (5, 11), "matrix product"),
    ("o(j, n, i) +=! a(n, k, i, l) * b(l, j, n, k)", (2, 3, 9, 4), (4, 8, 2, 3), "matrix product"),
    ("o(n, f, x, y) +=! a(n, c, x + i, y + j) * b(f, c, i, j)", (2, 3, 9, 8), (4, 3, 3, 2), "convolution"),
    ("o(x, f) +=! b(i, c, f) * a(2 * x + 3 * i + 1, c)", (21, 2), (3, 2, 4), "convolution"),
    ("o(x) +=! a(x + 4 - i) * b(i)", (17,), (5,), "convolution"),
    ("o(c, x) +=! a(c, x + i) * b(c, i)", (3, 17), (3, 5), None),
    ("o(i) +=! a(i, k) * b(k)", (20, 30), (30,), None),
    ("o(i, j) +=! a(i, k) * b(k, j) where k in 0:4", (9, 5), (5, 11), None),
    ("o(i, j) +=! a(i, k) * b(l, j)", (9, 5), (5, 11), None),
    ("o(x) +=! a(x + i, x + j) * b(i, j)", (9, 9), (2, 3), None),
]


@pytest.mark.parametrize(("body", "left", "right", "routine"), CASES)
def test_routine(body, left, right, routine, x64):
    dims = [", ".join(map(str, shape)) for shape in (left, right)]
    source = f"def f(float({dims[0]}) a, float({dims[1]}) b) -> o {{ {body} }}"
    rng = np.random.default_rng(0)
    args = rng.standard_normal(left), rng.standard_normal(right)
    xla, native = (dn.define(source, backend=backend) for backend in ("xla", "cpu"))
    assert (f"by its own {routine}" in xla.explain(*args)) if routine else ("its own" not in xla.explain(*args))

    def with_gradients(f):
        return f(*args), *jax.grad(lambda a, b: (f(a, b) ** 2).sum(), (0, 1))(*args)

    with on_cpu():
        expected = with_gradients(native)
    for a, b in zip(with_gradients(xla), expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-12 * np.abs(b).max())
