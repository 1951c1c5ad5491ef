"""Random sums of exponentials that the compiler's shortcuts apply to, with hostile values and their terms in NumPy.

Every NumPy array has the axes (b, i, j, k), with length 1 along those where it does not vary. The index k is reduced.
"""

import dataclasses
import random

import numpy as np
from scipy.special import logsumexp


def _sprinkled(value, rate):
    return lambda rng, x: np.where(rng.random(x.shape) < rate / x.size**0.5, value, x)


def _ramp(slope):
    return lambda rng, x: x + slope * rng.choice([-1, 1]) * np.arange(x.shape[-1])


def _empty_rows(rng, x):
    return np.where(rng.random((*x.shape[:-1], 1)) < 0.3, -np.inf, x)


VALUES = {
    "mild": lambda rng, x: x,
    "wide": lambda rng, x: 30 * x,
    "wider": lambda rng, x: 3000 * x,
    "a range of a million": lambda rng, x: 1e6 * x,
    "far above": lambda rng, x: x + 10 ** rng.uniform(1, 6),
    "far below": lambda rng, x: x - 10 ** rng.uniform(1, 6),
    "a slope": _ramp(5),
    "a cliff": _ramp(40),
    "mostly -inf": lambda rng, x: np.where(rng.random(x.shape) < 0.9, -np.inf, x),
    "rows of -inf": _empty_rows,
    "NaN": _sprinkled(np.nan, 0.1),
    "inf": _sprinkled(np.inf, 0.1),
    "outliers": _sprinkled(1e30, 0.1),
    "near outliers": _sprinkled(95, 0.3),
}
FACTORS = {
    "signed": lambda rng, x: x,
    "of all sizes": lambda rng, x: x * 10 ** rng.uniform(-12, 12, x.shape),
    "sparse": lambda rng, x: np.where(rng.random(x.shape) < 0.95, 0, x),
    "NaN": _sprinkled(np.nan, 0.1),
}


@dataclasses.dataclass
class Case:
    source: str
    inputs: dict
    addends: list  # The addends of the exponent.
    factor: np.ndarray | None  # The factor in front of the exponential, or None for a logsumexp.
    guard: np.ndarray
    order: str  # The order of the output's axes.
    shortcut: str

    def arranged(self, array):
        """Transpose an array with the axes (b, i, j) into the output's order."""
        return np.einsum(f"bij->{self.order}", array)


def _array(rng, recipes, name, shape, dtype):
    return recipes[name](rng, rng.standard_normal(shape)).astype(dtype)


def product_case(seed, dtype, values=None):
    """Return a case with the exponent `a + c`, where a does not vary with j, and c does not vary with i."""
    pick, rng = random.Random(seed), np.random.default_rng(seed)
    b, i, j, k = pick.choice([1, 2]), *pick.choices([16, 17, 24, 37], k=2), pick.choice([17, 21, 64, 150])
    first, second = values or (pick.choice(list(VALUES)), pick.choice([*VALUES, *["mild"] * 6]))
    a, toeplitz, transposed = _array(rng, VALUES, first, (b, i, k), dtype), pick.random() < 0.4, pick.random() < 0.5
    c = _array(rng, VALUES, second, (j + k - 1,) if toeplitz else (b, j, k), dtype)
    spread = c[np.subtract.outer(np.arange(j), np.arange(k)) + k - 1][None] if toeplitz else c
    inputs = {"a": a.transpose(0, 2, 1) if transposed else a, "c": c}
    types = [f"float({'B, K, I' if transposed else 'B, I, K'}) a", f"float({'C' if toeplitz else 'B, J, K'}) c"]
    term = f"a({'b, k, i' if transposed else 'b, i, k'}) + c({'K - 1 + j - k' if toeplitz else 'b, j, k'})"
    addends, factor, op, nothing = [a[:, :, None], spread[:, None]], None, "logsumexp", "-inf"
    if pick.random() < 0.5:
        with np.errstate(all="ignore"):  # Subtract a shift, as a softmax does, so that the sum is in range.
            top = np.nan_to_num(np.fmax.reduce(addends[0] + addends[1], -1), nan=0, posinf=0, neginf=0)
        w = _array(rng, FACTORS, "signed" if values else pick.choice(list(FACTORS)), (b, i, k), dtype)
        inputs |= {"w": w, "top": top + pick.choice([0, 0, 40])}
        types += ["float(B, I, K) w", "float(B, I, J) top"]
        addends.append(-inputs["top"][..., None])
        term, factor, op, nothing = f"w(b, i, k) * exp({term} - top(b, i, j))", w[:, :, None], "+", "0"
    guard = np.ones((j, k), bool)
    if pick.random() < 0.3:
        term, guard = f"k + 3 <= 2 * j ? {term} : {nothing}", np.arange(k) + 3 <= 2 * np.arange(j)[:, None]
    order = "".join(pick.sample("bij", 3))
    source = f"def f({', '.join(types)}) -> o {{ o({', '.join(order)}) {op}=! {term} where j in 0:{j}, k in 0:{k} }}"
    return Case(source, inputs, addends, factor, guard, order, "factorised")


PROFILES = {
    "-d": lambda d: -d,
    "-3 * sqrt(d)": lambda d: -3 * np.sqrt(d),
    "-(d / s)": lambda d: -d / 0.5,
    "-abs(1 - d)": lambda d: -np.abs(1 - d),
    "-40 * log1p(d)": lambda d: -40 * np.log1p(d),
    "d * s": lambda d: d * 0.5,
}


def cloud_case(seed, dtype, values=None):
    """Return a case whose exponent is a function of the distance between two points, plus a value at the second.

    The points are sorted, so that those with neighbouring indices are near each other.
    """
    pick, rng = random.Random(seed), np.random.default_rng(seed)
    b, dims, i, k = pick.choice([1, 2]), pick.choice([1, 2, 3]), pick.choice([64, 75]), pick.choice([128, 203])
    scale, shift = pick.choice([3, 30, 3000]), pick.choice([0, 0, 1e4])
    x, y = (np.sort(rng.random((b, n, dims)) * scale + shift, 1).astype(dtype) for n in (i, k))
    if not values and pick.random() < 0.3:
        pick.choice([x, y])[0, pick.randrange(i), 0] = pick.choice([np.nan, 1e15, -1e3])
    h = _array(rng, VALUES, values[0] if values else pick.choice(list(VALUES)), (b, k), dtype)
    profile = pick.choice(list(PROFILES))
    inputs = {"x": x, "y": y, "h": h, "s": dtype(0.5)}
    types = ["float(B, I, D) x", "float(B, K, D) y", "float(B, K) h", "float s"]
    distances = np.sum((x[:, :, None].astype(float) - y[:, None]) ** 2, -1)[:, :, None]
    addends, factor, op, term = (
        [h[:, None, None], PROFILES[profile](distances)],
        None,
        "logsumexp",
        f"h(b, k) + {profile}",
    )
    if pick.random() < 0.4:
        inputs["w"] = _array(rng, FACTORS, pick.choice(list(FACTORS)), (b, k), dtype)
        types.append("float(B, K) w")
        term, factor, op = f"w(b, k) * exp({term})", inputs["w"][:, None, None], "+"
    gaps = ", ".join(f"g{n} = x(b, i, {n}) - y(b, k, {n})" for n in range(dims))
    squares = " + ".join(f"g{n} * g{n}" for n in range(dims))
    source = f"def f({', '.join(types)}) -> o {{ o(b, i) {op}=! {term} where {gaps}, d = {squares} }}"
    return Case(source, inputs, addends, factor, np.ones(k, bool), "bi", "skips each tile")


def expected(case, dtype):
    """Return the exact result, a bound on its rounding error, and a mask of the elements that may overflow."""
    info = np.finfo(dtype)
    with np.errstate(all="ignore"):
        addends = [x.astype(float) for x in case.addends]
        exponent = np.where(case.guard, sum(addends), -np.inf)
        slack = 4 * float(info.eps) * np.nan_to_num(2 + sum(map(np.abs, addends)), nan=0, posinf=0)
        if case.factor is None:
            exact = logsumexp(exponent, -1)
            error = logsumexp(exponent + slack, -1) - exact + 4 * info.eps * (1 + np.abs(exact))
            return case.arranged(exact), case.arranged(np.nan_to_num(error)), False
        factor = np.where(case.guard, case.factor.astype(float), 0)
        terms = factor * np.exp(exponent)
        greatest = np.abs(factor) * np.exp(exponent + slack)
        error = np.sum(greatest * (1 + 16 * info.eps) - np.abs(terms) + 64 * info.tiny * (1 + np.abs(factor)), -1)
        overflows = ((exponent + slack > np.log(info.max) - 1) | (greatest > info.max / 1e3)).any(-1)
        return case.arranged(terms.sum(-1)), case.arranged(np.nan_to_num(error)), case.arranged(overflows)
