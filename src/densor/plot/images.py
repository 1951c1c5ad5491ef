"""Pictures on a colour scale: the density and the vector field of a flow in the plane, and slices of a volume.

A flow is a continuous normalising flow (`CNF`), which carries a simple density along a vector field from t = 0 to 1.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import jax
import numpy as np
from jax.typing import ArrayLike

from densor._common.arguments import as_array, as_count, as_real
from densor._common.pytrees import PyTree
from densor.flows import CNF
from densor.plot import canvas
from densor.plot.canvas import FAILURE_COLOUR, Artist, Axes, ScalarMappable
from densor.transport import Grid

# These numbers were chosen by hand, so that a picture is easy to read and quick to draw.
_NUM_DRAWS = 512  # The default limits of the axes are found from this many random samples of the flow.
_NUM_ARROWS = 17  # This many arrows fit along the longer side.
_MAX_ASPECT = 4  # If one axis's range is over this many times the other's, each axis gets its own scale.
_NUM_SLICES = 6
_SLICE_GAP = 0.04  # the gap between slices, as a fraction of their width
_NOT_FINITE_COLOURS = {"-inf": FAILURE_COLOUR, "inf": "darkorange", "NaN": "cyan"}
_NOT_FINITE_TESTS: dict[str, Callable] = {"-inf": np.isneginf, "inf": np.isposinf, "NaN": np.isnan}


def flow(
    flow: CNF,
    *,
    t: float = 0.5,
    limits: ArrayLike | Sequence | None = None,
    resolution: int = 80,
    condition: PyTree = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the density of a flow in two dimensions, under arrows of its vector field.

    The density of each cell of the picture takes one ODE solve, and a cell whose solve fails is red.

    Args:
        flow: A `CNF` with `dim=2`. The density that is drawn is the one at t = 1, which models the data. It is always
            computed with `divergence="exact"`.
        t: The time of the vector field, from 0 to 1. The arrows show relative speeds, and have no absolute scale.
        limits: `(low, high)` for both axes, or one such pair for each. By default they enclose nearly all of a random
            sample from the flow.
        resolution: The number of cells along each side.
        condition: For a conditional flow, the value to condition on. It must be a single value, and not a batch.
        ax: The axes to draw on. By default, those of a new figure.
    """
    canvas.check_axes(ax)
    canvas.check_drawable("flow", flow, CNF, "a dn.flows.CNF, such as the `model` that fit returns")
    if flow.dim != 2:
        raise ValueError(f"`flow` must have 2 dimensions to be drawn, not {flow.dim}.")
    if not 0 <= as_real("t", t) <= 1:
        raise ValueError(f"`t` must be from 0 to 1, not {t}.")
    resolution = as_count("resolution", resolution, 2)
    flow = flow.with_options(divergence="exact", throw=False)
    box = _box_of_draws(flow, condition) if limits is None else _as_box(limits)
    cells = _cell_centres(box, (resolution, resolution))
    log_density = np.asarray(flow.log_prob(cells, condition=_repeat_condition(condition, len(cells))), np.float64)
    ax = canvas.axes_or_new(ax)
    _draw_density(ax, np.exp(log_density).reshape(resolution, resolution), box)
    _draw_field(ax, flow, float(t), condition, box)
    return ax


def _as_box(limits: object) -> np.ndarray:
    """Convert `limits` to a box, which in this file is an array with a row of (low, high) for each of the two axes."""
    try:
        box = np.broadcast_to(np.asarray(limits, np.float64), (2, 2))
    except (TypeError, ValueError):
        box = np.full((2, 2), np.nan)  # This fails the test below.
    if not (np.isfinite(box).all() and np.all(box[:, 0] < box[:, 1])):
        raise ValueError(f"`limits` must be finite (low, high), or one such pair for each axis, not {limits!r:.80}.")
    return box


def _box_of_draws(flow: CNF, condition: PyTree) -> np.ndarray:
    """Return limits that enclose nearly all of a random sample from the flow, with a margin."""
    draws = np.asarray(
        flow.sample(_NUM_DRAWS, key=jax.random.key(0), condition=_repeat_condition(condition, _NUM_DRAWS)), np.float64
    )
    if not len(draws := draws[np.isfinite(draws).all(1)]):
        raise ValueError("`flow` fails on every draw, so it has no default `limits`. flow.sample says why it fails.")
    low, high = np.quantile(draws, (0.01, 0.99), axis=0)
    # The box is centred between the two quantiles. Extending 0.5 times their distance to each side would just reach
    # them, so the factor 0.7 leaves a margin. `_axis_units` may first widen the narrower range to match the other.
    return (low + high)[:, None] / 2 + 0.7 * _axis_units(high - low)[:, None] * np.array([-1, 1])


def _repeat_condition(condition: PyTree, count: int) -> PyTree:
    """Give each of `count` points a copy of the condition.

    A flow accepts either one condition or one for each point. Without the copies, it would mistake a single condition
    whose length happens to be `count` for one condition for each point.
    """
    return jax.tree.map(lambda x: np.broadcast_to(as_array("condition", x), (count, *np.shape(x))), condition)


def _cell_centres(box: np.ndarray, counts: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return the centres of a grid of `counts` cells over `box`, as rows, with x running fastest."""
    sides = [
        low + (high - low) * (np.arange(count) + 0.5) / count for (low, high), count in zip(box, counts, strict=True)
    ]
    return np.stack(np.meshgrid(*sides), -1).reshape(-1, 2)


def _draw_density(ax: Axes, density: np.ndarray, box: np.ndarray) -> None:
    from matplotlib import colormaps

    colours = colormaps["Blues"].with_extremes(bad=FAILURE_COLOUR)
    top = np.max(density, where=np.isfinite(density), initial=0) or 1
    image = ax.imshow(
        density, colours, vmin=0, vmax=top, origin="lower", extent=tuple(box.ravel()), interpolation="bilinear"
    )
    canvas.add_colour_bar(ax, image, "density")
    if failed := np.isnan(density).sum():
        canvas.add_legend_below(ax, [canvas.legend_patch(FAILURE_COLOUR, f"{failed} of {density.size} solves failed")])


def _draw_field(ax: Axes, flow: CNF, t: float, condition: PyTree, box: np.ndarray) -> None:
    sides = np.ptp(box, axis=1)
    units = _axis_units(sides)
    points = _cell_centres(box, np.ceil(_NUM_ARROWS * (sides / units)))
    velocity = jax.jit(lambda x: flow.velocity(t, x, condition=_repeat_condition(condition, len(x))))
    arrows = np.ma.masked_invalid(np.asarray(velocity(points), np.float64))
    speeds = np.hypot(*(arrows / units).T)
    # If the fastest point set the scale, a few outliers would shrink the other arrows to dots. So the scale comes from
    # the 95th percentile of the speeds. An arrow with that speed covers 0.9 of the distance between neighbouring
    # arrows, and faster arrows are shortened to that length.
    max_speed = (np.quantile(speeds.compressed(), 0.95) if speeds.count() else 0) or 1
    arrows /= np.maximum(speeds / max_speed, 1)[:, None]
    scale = max_speed * _NUM_ARROWS / 0.9
    ax.quiver(*points.T, *arrows.T, angles="xy", scale_units="xy", scale=scale, pivot="middle", color="0.15", alpha=0.7)
    ax.set(xlim=box[0], ylim=box[1], aspect=units[0] / units[1], title=f"density, and the field at t = {t:g}")


def _axis_units(sides: np.ndarray) -> np.ndarray:
    """Return a distance along x and one along y that should look equally long, given the ranges `sides` of the axes.

    Both distances are the longer range, so that x and y have one scale. If that would make the picture too thin, each
    distance is the range of its own axis, which makes the picture square.
    """
    return sides if sides.max() > _MAX_ASPECT * sides.min() else np.full(2, sides.max())


def slices(
    volume: ArrayLike | Grid,
    *,
    axis: int = -1,
    indices: int | Sequence[int] | None = None,
    norm: Any = None,
    cmap: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw slices of a volume side by side, on one colour scale. -inf is red, inf orange and NaN cyan.

    Each slice shows the two axes other than `axis`. The first of them runs to the right, and the second upwards. The
    legend counts the values that are not finite in the whole volume, since the slices may miss them.

    Args:
        volume: A real array with three axes, or a `Grid` that holds one, whose spacing sets the cells' aspect ratio.
        axis: The axis to cut across.
        indices: Where to cut: an int, or several. By default there are six evenly spaced slices.
        norm, cmap: As for Matplotlib's `imshow`. `norm="symlog"` suits a log-density with a wide range.
        ax: The axes to draw on. By default, those of a new figure.
    """
    canvas.check_axes(ax)
    values, spacing = _as_volume(volume)
    axis = _as_index("axis", axis, 3)
    indices = _as_indices(indices, values.shape[axis])
    # `shown` is indexed by (slice, y, x), since `imshow` draws an image's first axis vertically.
    shown = np.moveaxis(values.take(indices, axis), axis, 0).swapaxes(1, 2).astype(np.float64)
    colours = _colour_scale(shown, norm, cmap)
    ax = canvas.axes_or_new(ax)
    extents = _slice_extents(len(indices), *np.delete(spacing * values.shape, axis))
    for index, plane, extent in zip(indices, shown, extents, strict=True):
        _draw_slice(ax, plane, extent, colours, f"[{', '.join(str(index) if n == axis else ':' for n in range(3))}]")
    ax.set(xlim=(0, extents[:, 1].max()), ylim=(extents[:, 2].min(), 0), xticks=[], yticks=[], frame_on=False)
    if np.isfinite(shown).any():
        canvas.add_colour_bar(ax, colours)
    canvas.add_legend_below(ax, _not_finite_legend(values))
    return ax


def _as_volume(volume: object) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of a volume, and the side lengths of one cell."""
    canvas.check_concrete("volume", volume)
    values = volume.density if isinstance(volume, Grid) else volume
    # A masked cell is drawn as NaN, and not as the value that the mask hides.
    if isinstance(values, np.ma.MaskedArray):
        values = np.where(np.ma.getmaskarray(values), np.nan, values.data)
    values = np.asarray(as_array("volume", values))
    if not np.can_cast(values.dtype, np.float64, "same_kind"):
        raise TypeError(f"`volume` must be a real array or a dn.transport.Grid, not an array of {values.dtype}.")
    if values.ndim != 3 or not values.size:
        hint = " For one image, pass volume[..., None]." if values.ndim == 2 else ""
        raise ValueError(f"`volume` must have three axes and at least one cell, not shape {values.shape}.{hint}")
    return values, np.asarray(volume.spacing) if isinstance(volume, Grid) else np.ones(3)


def _as_index(name: str, index: SupportsIndex, size: int) -> int:
    try:
        index = operator.index(index)
    except TypeError:
        raise TypeError(f"`{name}` must be an int, not {index!r:.80}.") from None
    if not -size <= index < size:
        raise ValueError(f"`{name}` must be from {-size} to {size - 1}, not {index}.")
    return index % size


def _as_indices(indices: Any, size: int) -> list[int]:
    if indices is None:  # Cut through the middle of each of `count` equal slabs.
        count = min(size, _NUM_SLICES)
        return [size * (2 * n + 1) // (2 * count) for n in range(count)]
    if not np.ndim(indices):
        return [_as_index("indices", indices, size)]
    if not len(indices):
        raise ValueError("`indices` must hold at least one index.")
    return [_as_index(f"indices[{n}]", index, size) for n, index in enumerate(indices)]


def _colour_scale(shown: np.ndarray, norm: Any, cmap: Any) -> ScalarMappable:
    """Return one colour scale for all the slices. Limits that `norm` leaves unset come from their finite values."""
    from matplotlib import cm

    colours = cm.ScalarMappable(norm, cmap)
    colours.norm.autoscale_None(finite if len(finite := shown[np.isfinite(shown)]) else np.ones(1))
    return colours


def _slice_extents(count: int, width: float, height: float) -> np.ndarray:
    """Return each slice's left, right, bottom and top, in the grid of slices that best fills a landscape frame."""
    across, down = width * (1 + _SLICE_GAP), height + _SLICE_GAP * width

    def frame_height(columns: int) -> float:
        """Return the height of the smallest frame, 1.4 times as wide as it is high, that holds this many columns."""
        return max(columns * across / 1.4, math.ceil(count / columns) * down)

    row, column = np.divmod(np.arange(count), min(range(1, count + 1), key=frame_height))
    return np.column_stack([column * across, column * across + width, -row * down - height, -row * down])


def _draw_slice(ax: Axes, plane: np.ndarray, extent: np.ndarray, colours: ScalarMappable, label: str) -> None:
    from matplotlib.colors import to_rgba

    place: dict[str, Any] = {"origin": "lower", "extent": tuple(extent), "interpolation": "nearest"}
    ax.imshow(plane, colours.cmap, colours.norm, **place)  # type: ignore[arg-type]
    # A colour map gives -inf, inf and NaN all one colour, so a second image on top gives each its own.
    if not np.isfinite(plane).all():
        marks = np.zeros((*plane.shape, 4))
        for name, test in _NOT_FINITE_TESTS.items():
            marks[test(plane)] = to_rgba(_NOT_FINITE_COLOURS[name])
        ax.imshow(marks, **place)
    backing = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1}
    corner = extent[0], extent[3]
    ax.annotate(label, corner, (2, -2), textcoords="offset points", va="top", fontsize="x-small", bbox=backing)


def _not_finite_legend(values: np.ndarray) -> list[Artist]:
    """Return a legend entry, with a count, for each kind of value in the volume that is not finite."""
    counts = {name: np.count_nonzero(test(values)) for name, test in _NOT_FINITE_TESTS.items()}
    return [canvas.legend_patch(_NOT_FINITE_COLOURS[name], f"{name} ({n:,} in all)") for name, n in counts.items() if n]
