"""Slices of a volume, side by side."""

import math
import operator
from typing import Any

import numpy as np

from densor._common.arguments import as_array
from densor.plot import canvas
from densor.plot.canvas import Axes
from densor.transport import Grid

_SLICES = 6
_NOT_FINITE: dict[str, tuple[Any, str]] = {
    "-inf": (np.isneginf, canvas.ALARM),
    "inf": (np.isposinf, "darkorange"),
    "NaN": (np.isnan, "cyan"),
}
_GAP = 0.04  # between slices, as a share of their size


def slices(
    volume: Any, *, axis: int = -1, indices: Any = None, norm: Any = None, cmap: Any = None, ax: Axes | None = None
) -> Axes:
    """Draw slices of a volume side by side, on one colour scale. -inf is red, inf orange and NaN cyan.

    In each slice the first of the other two axes runs to the right, and the second upwards. The legend counts the
    values that are not finite in the whole volume, since the slices may miss them.

    Args:
        volume: A real array with three axes, or such a `Grid`, whose spacing sets the cells' shape.
        axis: The axis to cut across.
        indices: Where to cut: an int, or several. By default, at six even steps.
        norm, cmap: As for Matplotlib's `imshow`. `norm="symlog"` suits a log-density that falls a long way.
        ax: The axes to draw on. By default, those of a new figure.
    """
    canvas.check_axes(ax)
    values, spacing = _as_volume(volume)
    axis = _as_index("axis", axis, 3)
    indices = _as_indices(indices, values.shape[axis])
    shown = np.moveaxis(values.take(indices, axis), axis, 0).swapaxes(1, 2).astype(np.float64)
    colours = _colour_scale(shown, norm, cmap)
    ax = canvas.axes_or_new(ax)
    extents = _extents(len(indices), *np.delete(spacing * values.shape, axis))
    for index, plane, extent in zip(indices, shown, extents, strict=True):
        _draw_slice(ax, plane, extent, colours, f"[{', '.join(str(index) if n == axis else ':' for n in range(3))}]")
    ax.set(xlim=(0, extents[:, 1].max()), ylim=(extents[:, 2].min(), 0), xticks=[], yticks=[], frame_on=False)
    if np.isfinite(shown).any():
        canvas.add_colour_bar(ax, colours)
    canvas.add_legend_below(ax, _swatches(values))
    return ax


def _as_volume(volume: Any) -> tuple[np.ndarray, np.ndarray]:
    """The values, and the sides of a cell."""
    canvas.check_concrete("volume", volume)
    values = volume.density if isinstance(volume, Grid) else volume
    # A masked cell is drawn as NaN, and not as the value that the mask hides.
    if isinstance(values, np.ma.MaskedArray):
        values = np.where(np.ma.getmaskarray(values), np.nan, values.data)
    values = np.asarray(as_array("volume", values))
    if not np.can_cast(values.dtype, np.float64, "same_kind"):
        raise TypeError(f"`volume` must be a real array or a dn.transport.Grid, not an array of {values.dtype}.")
    if values.ndim != 3 or not values.size:
        hint = " For one image, pass volume[..., None]." * (values.ndim == 2)
        raise ValueError(f"`volume` must have three axes and at least one cell, not shape {values.shape}.{hint}")
    return values, np.asarray(volume.spacing) if isinstance(volume, Grid) else np.ones(3)


def _as_index(name: str, index: Any, size: int) -> int:
    try:
        index = operator.index(index)
    except TypeError:
        raise TypeError(f"`{name}` must be an int, not {index!r:.80}.") from None
    if not -size <= index < size:
        raise ValueError(f"`{name}` must be from {-size} to {size - 1}, not {index}.")
    return index % size


def _as_indices(indices: Any, size: int) -> list[int]:
    if indices is None:
        count = min(size, _SLICES)
        return [size * (2 * n + 1) // (2 * count) for n in range(count)]
    if not np.ndim(indices):
        return [_as_index("indices", indices, size)]
    if not len(indices):
        raise ValueError("`indices` must hold at least one index.")
    return [_as_index(f"indices[{n}]", index, size) for n, index in enumerate(indices)]


def _colour_scale(shown: np.ndarray, norm: Any, cmap: Any) -> Any:
    from matplotlib.cm import ScalarMappable

    colours = ScalarMappable(norm, cmap)
    colours.norm.autoscale_None(finite if len(finite := shown[np.isfinite(shown)]) else np.ones(1))
    return colours


def _extents(count: int, width: float, height: float) -> np.ndarray:
    """Each slice's left, right, bottom and top, in rows down from 0 that fill a landscape frame best."""
    across, down = width * (1 + _GAP), height + _GAP * width

    def frame(columns: int) -> float:
        return max(columns * across / 1.4, math.ceil(count / columns) * down)

    row, column = np.divmod(np.arange(count), min(range(1, count + 1), key=frame))
    return np.column_stack([column * across, column * across + width, -row * down - height, -row * down])


def _draw_slice(ax: Axes, plane: np.ndarray, extent: np.ndarray, colours: Any, label: str) -> None:
    from matplotlib.colors import to_rgba

    place: dict[str, Any] = {"origin": "lower", "extent": tuple(extent), "interpolation": "nearest"}
    ax.imshow(plane, colours.cmap, colours.norm, **place)
    if not np.isfinite(plane).all():  # Matplotlib has one colour for all three
        marks = np.zeros((*plane.shape, 4))
        for test, colour in _NOT_FINITE.values():
            marks[test(plane)] = to_rgba(colour)
        ax.imshow(marks, **place)
    box = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1}
    corner = extent[0], extent[3]
    ax.annotate(label, corner, (2, -2), textcoords="offset points", va="top", fontsize="x-small", bbox=box)


def _swatches(values: np.ndarray) -> list[Any]:
    counts = [(name, colour, np.count_nonzero(test(values))) for name, (test, colour) in _NOT_FINITE.items()]
    return [canvas.swatch(colour, f"{name} ({count:,} in all)") for name, colour, count in counts if count]
