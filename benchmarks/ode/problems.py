"""Standard initial value problems.

The stiff ones and Pleiades, with their reference values, are from the Test Set for IVP Solvers (Mazzia and others,
University of Bari). The Arenstorf orbit is from Hairer, Norsett and Wanner. Fields work on NumPy's arrays and on JAX's.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike


class Problem(NamedTuple):
    """An autonomous initial value problem that starts at t = 0."""

    rates: Callable[[Array], list[Array] | Array]
    y0: Sequence[float]
    t1: float
    y1: Sequence[float]  # the published state at t1
    floor: float = 1  # the absolute tolerance, as a fraction of the relative one

    def field(self, t: Array, y: Array, args: None) -> Array:
        rates = self.rates(y)
        return jnp.stack(rates) if isinstance(rates, list) else rates

    def relative_error(self, y1: ArrayLike) -> float:
        """Return the greatest relative error in any component of the last state."""
        return float(np.max(np.abs(np.asarray(y1) / np.array(self.y1) - 1)))


def lotka_volterra(t: Array, y: Array, p: Array) -> Array:
    return jnp.stack([p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]])


def _rober(y: Array) -> list[Array]:
    slow, medium, fast = 0.04 * y[0], 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
    return [medium - slow, slow - medium - fast, fast]


def _hires(y: Array) -> list[Array]:
    binding = 280 * y[5] * y[7]
    return [
        -1.71 * y[0] + 0.43 * y[1] + 8.32 * y[2] + 0.0007,
        1.71 * y[0] - 8.75 * y[1],
        -10.03 * y[2] + 0.43 * y[3] + 0.035 * y[4],
        8.32 * y[1] + 1.71 * y[2] - 1.12 * y[3],
        -1.745 * y[4] + 0.43 * y[5] + 0.43 * y[6],
        -binding + 0.69 * y[3] + 1.71 * y[4] - 0.43 * y[5] + 0.69 * y[6],
        binding - 1.81 * y[6],
        -binding + 1.81 * y[6],
    ]


def _arenstorf(y: Array, moon: float = 0.012277471) -> list[Array]:
    pulls = (1 - moon) / ((y[0] + moon) ** 2 + y[1] ** 2) ** 1.5, moon / ((y[0] - 1 + moon) ** 2 + y[1] ** 2) ** 1.5
    along = y[0] + 2 * y[3] - pulls[0] * (y[0] + moon) - pulls[1] * (y[0] - 1 + moon)
    return [y[2], y[3], along, y[1] - 2 * y[2] - (pulls[0] + pulls[1]) * y[1]]


def _pleiades(y: Array) -> Array:
    places = y[:14].reshape(2, 7)
    apart = places[:, None, :] - places[:, :, None]
    pulls = np.arange(1.0, 8) / ((apart**2).sum(0) + np.eye(7)) ** 1.5
    return jnp.concatenate([y[14:], (apart * pulls).sum(2).ravel()])


ORBIT = (0.994, 0, 0, -2.00158510637908252)
STIFF = {
    "ROBER": Problem(
        _rober, (1, 0, 0), 1e11,
        (2.083340149701255e-08, 8.333360770334713e-14, 0.999999979166505),
        floor=1e-10,
    ),
    "HIRES": Problem(
        _hires, (1, 0, 0, 0, 0, 0, 0, 0.0057), 321.8122,
        (0.0007371312573325668, 0.0001442485726316185, 5.888729740967575e-05, 0.001175651343283149,
         0.002386356198831331, 0.006238968252742796, 0.002849998395185769, 0.002850001604814231),
        floor=1e-3,
    ),
    "VDPOL": Problem(
        lambda y: [y[1], 1000 * (1 - y[0] ** 2) * y[1] - y[0]], (2, 0), 2000,
        (1.706167732170469, -0.0008928097010248125),
    ),
}  # fmt: skip
NONSTIFF = {
    "ARENSTORF": Problem(_arenstorf, ORBIT, 17.065216560157964, ORBIT),
    "PLEIADES": Problem(
        _pleiades,
        (3, 3, -1, -3, 2, -2, 2, 3, -3, 2, 0, 0, -4, 4, 0, 0, 0, 0, 0, 1.75, -1.5, 0, 0, 0, -1.25, 1, 0, 0), 3,
        (0.3706139143970502, 3.237284092057233, -3.222559032418324, 0.659709145577531, 0.3425581707156584,
         1.562172101400631, -0.7003092922212495, -3.943437585517392, -3.27138097397255, 5.225081843456543,
         -2.59061243497747, 1.198213693392275, -0.2429682344935824, 1.09144924042898, 3.417003806314313,
         1.354584501625501, -2.590065597810775, 2.025053734714242, -1.155815100160448, -0.8072988170223021,
         0.595239635420871, -3.74124496123401, 0.377345968575063, 0.9386858869551074, 0.3667922227200571,
         -0.347404635380849, 2.344915448180937, -1.947020434263292),
    ),
}  # fmt: skip
