"""The density and the field of a flow in the plane."""

from typing import Any

import jax
import numpy as np

from densor._common.arguments import as_array, as_count
from densor.flows import CNF
from densor.plot import canvas
from densor.plot.canvas import Axes

_DRAWS = 512  # to find where the mass is
_ARROWS = 17  # along the longer side
_SLIVER = 4  # beyond this ratio of the sides, each axis has its own scale


def flow(
    flow: CNF,
    *,
    t: float = 0.5,
    limits: Any = None,
    resolution: int = 80,
    condition: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the density of a flow in two dimensions, under arrows of its field. Cells whose solve fails are red.

    Args:
        flow: A `CNF` with `dim=2`. Its density is that of the data, at t = 1, and always with the exact divergence.
        t: The time of the field, from 0 to 1. The arrows' lengths are relative to each other.
        limits: `(low, high)` for both axes, or one such pair for each. By default, a frame around the flow's draws.
        resolution: The number of cells along each side. Each costs a solve.
        condition: One condition, for a flow that takes one.
        ax: The axes to draw on. By default, those of a new figure.
    """
    canvas.check_axes(ax)
    canvas.check_drawable("flow", flow, CNF, "a dn.flows.CNF, such as the `model` that fit returns")
    if flow.dim != 2:
        raise ValueError(f"`flow` must have 2 dimensions to be drawn, not {flow.dim}.")
    t, resolution = _as_time(t), as_count("resolution", resolution, 2)
    flow = flow.with_options(divergence="exact", throw=False)
    box = _box_of_draws(flow, condition) if limits is None else _as_box(limits)
    cells = _centres(box, (resolution, resolution))
    log_density = np.asarray(flow.log_prob(cells, condition=_for_each(condition, len(cells))), np.float64)
    ax = canvas.axes_or_new(ax)
    _draw_density(ax, np.exp(log_density).reshape(resolution, resolution), box)
    _draw_field(ax, flow, t, condition, box)
    return ax


def _as_time(t: Any) -> float:
    if np.shape(t) or np.asarray(t).dtype.kind not in "iuf":
        raise TypeError(f"`t` must be a number, not {t!r:.80}.")
    if not 0 <= t <= 1:
        raise ValueError(f"`t` must be from 0 to 1, not {t}.")
    return float(t)


def _as_box(limits: Any) -> np.ndarray:
    """A row of (low, high) for each axis."""
    try:
        box = np.broadcast_to(np.asarray(limits, np.float64), (2, 2))
    except (TypeError, ValueError):
        box = np.full((2, 2), np.nan)
    if not (np.isfinite(box).all() and np.all(box[:, 0] < box[:, 1])):
        raise ValueError(f"`limits` must be finite (low, high), or one such pair for each axis, not {limits!r:.80}.")
    return box


def _box_of_draws(flow: CNF, condition: Any) -> np.ndarray:
    draws = np.asarray(flow.sample(_DRAWS, key=jax.random.key(0), condition=_for_each(condition, _DRAWS)), np.float64)
    if not len(draws := draws[np.isfinite(draws).all(1)]):
        raise ValueError("`flow` fails on every draw, so it has no default `limits`. flow.sample says why it fails.")
    low, high = np.quantile(draws, (0.01, 0.99), axis=0)
    return (low + high)[:, None] / 2 + 0.7 * _frame(high - low)[:, None] * np.array([-1, 1])


def _for_each(condition: Any, count: int) -> Any:
    """A flow would split a shared condition that happens to be `count` long among the points."""
    return jax.tree.map(lambda x: np.broadcast_to(as_array("condition", x), (count, *np.shape(x))), condition)


def _centres(box: np.ndarray, counts: Any) -> np.ndarray:
    """Those of a grid of `counts` cells, as rows, with x running fastest."""
    sides = [
        low + (high - low) * (np.arange(count) + 0.5) / count for (low, high), count in zip(box, counts, strict=True)
    ]
    return np.stack(np.meshgrid(*sides), -1).reshape(-1, 2)


def _draw_density(ax: Axes, density: np.ndarray, box: np.ndarray) -> None:
    from matplotlib import colormaps

    colours = colormaps["Blues"].with_extremes(bad=canvas.ALARM)
    top = np.max(density, where=np.isfinite(density), initial=0) or 1
    image = ax.imshow(
        density, colours, vmin=0, vmax=top, origin="lower", extent=tuple(box.ravel()), interpolation="bilinear"
    )
    canvas.add_colour_bar(ax, image, "density")
    if failed := np.isnan(density).sum():
        canvas.add_legend_below(ax, [canvas.swatch(canvas.ALARM, f"{failed} of {density.size} solves failed")])


def _draw_field(ax: Axes, flow: CNF, t: float, condition: Any, box: np.ndarray) -> None:
    sides = np.ptp(box, axis=1)
    frame = _frame(sides)
    points = _centres(box, np.ceil(_ARROWS * (sides / frame)))
    velocity = jax.jit(lambda x: flow.velocity(t, x, condition=_for_each(condition, len(x))))
    arrows = np.ma.masked_invalid(np.asarray(velocity(points), np.float64))
    speeds = np.hypot(*(arrows / frame).T)
    # A few fast points would shrink all the other arrows to dots, so they are cut to the length of a cell.
    fast = (np.quantile(speeds.compressed(), 0.95) if speeds.count() else 0) or 1
    arrows /= np.maximum(speeds / fast, 1)[:, None]
    scale = fast * _ARROWS / 0.9
    ax.quiver(*points.T, *arrows.T, angles="xy", scale_units="xy", scale=scale, pivot="middle", color="0.15", alpha=0.7)
    ax.set(xlim=box[0], ylim=box[1], aspect=frame[0] / frame[1], title=f"density, and the field at t = {t:g}")


def _frame(sides: np.ndarray) -> np.ndarray:
    """The lengths along x and y that look alike: equal ones, unless the picture would then be a sliver."""
    return sides if sides.max() > _SLIVER * sides.min() else np.full(2, sides.max())
