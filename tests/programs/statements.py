"""Statements with every kind of access, each with a NumPy reference, for testing the schedules of a back end."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view as windows

import densor as dn

SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 63, 65, 129]
REDUCE = {"+": np.sum, "max": np.max, "logsumexp": np.logaddexp.reduce, "argmin": np.argmin, "min": np.min}


def padded(a):
    return np.pad(a, ((0, 0), (2, 2)), constant_values=-9)


def scattered(a, ix):
    out = np.zeros(a.shape)
    np.add.at(out, ix, a)
    return out


# The inputs are a(I, K), b(K, J), c(I, K, J) and ix(I). In a reference, `reduce` folds the terms along axis 1.
PROGRAMS = {
    "o(i, j) OP=! a(i, k) * b(k, j)": lambda reduce, a, b, **_: reduce(a[:, :, None] * b),
    "o(j, i) OP=! c(i, k, j) + b(K - 1 - k, J - 1 - j)": lambda reduce, b, c, **_: reduce(c + b[::-1, ::-1]).T,
    "o(i) OP=! a(i, k) - k": lambda reduce, a, **_: reduce(a - np.arange(a.shape[1])),
    "o(k, j) OP=! c(i, k, j) * a(i, k)": lambda reduce, a, c, **_: reduce((c * a[..., None]).swapaxes(0, 1)),
    "o(j) OP=! c(i, k, j) * a(i, k)": lambda reduce, a, c, **_: reduce((c * a[..., None]).T.reshape(c.shape[2], -1)),
    "o OP=! a(i, k) + b(k, j)": lambda reduce, a, b, **_: reduce((a[:, :, None] + b).reshape(1, -1))[0],
    "o(i, x) OP=! x + t >= 2 && x + t < K + 2 ? a(i, x + t - 2) : -9 where x in 0:K, t in 0:5": (
        lambda reduce, a, **_: reduce(windows(padded(a), 5, axis=1).swapaxes(1, 2))
    ),
    "o(i, x) OP=! a(i, 3 * x) + b(2 * k, 0)": lambda reduce, a, b, **_: reduce(a[:, None, ::3] + b[::2, :1]),
    "o(i, j) OP=! c(ix(i), k, j) * (a(i, k) * a(i, k) + 1)": (
        lambda reduce, a, c, ix, **_: reduce(c[ix] * (a * a + 1)[..., None])
    ),
    "d(i, j) +=! a(i, k) * b(k, j) * 0.25 o(i) OP=! d(i, j)": lambda reduce, a, b, **_: reduce(a @ b / 4),
    "o(k, j, i) = c(i, k, j) - a(i, k)": lambda a, c, **_: (c - a[..., None]).transpose(1, 2, 0),
    "o(i, k) = 0.0 where exists a(i, k) o(ix(i), k) += a(i, k)": lambda a, ix, **_: scattered(a, ix),
    "o(k, i) = 0.0 where exists a(i, k) o(k, ix(i)) += c(i, k, j)": lambda c, ix, **_: scattered(c.sum(2), ix).T,
    "o(i, x) +=! x - k >= 0 && x - k < J ? a(i, k) * b(0, x - k) : 0 where x in 0:K + J - 1, k in 0:K": (
        lambda a, b, **_: np.array([np.convolve(row, b[0]) for row in a])
    ),
}


def check_statement(body, backend, choices, repeats=3):
    ops = [op for op in REDUCE if op != "argmin" or not body.startswith(("o(j) ", "o "))]
    for op in choices.sample(ops, repeats):
        rng, dtype = np.random.default_rng(choices.randrange(1 << 30)), choices.choice([np.float32, np.float64])
        i, k, j = choices.choices(SIZES, k=3)
        # The inputs are small whole numbers, so that sums are exact and ties are common.
        args = {n: rng.integers(-5, 6, s).astype(dtype) for n, s in {"a": (i, k), "b": (k, j), "c": (i, k, j)}.items()}
        args["ix"] = rng.integers(i, size=i)
        parameters = "float(I, K) a, float(K, J) b, float(I, K, J) c, int(I) ix"
        kernel = dn.define(f"def f({parameters}) -> o {{ {body.replace('OP', op)} }}", backend=backend)
        expected = PROGRAMS[body](reduce=lambda terms, op=op: REDUCE[op](terms.astype(float), axis=1), **args)
        rounding = 1e-5 if dtype == np.float32 else 1e-10
        tolerance = rounding if op == "logsumexp" else 0
        np.testing.assert_allclose(
            kernel(**args), expected, tolerance / 10, tolerance, err_msg=f"{op} {i, k, j} {dtype}"
        )
