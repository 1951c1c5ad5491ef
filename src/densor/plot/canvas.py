"""What the pictures share. Matplotlib is imported at the first drawing, so that `from densor import *` needs none."""

from typing import TYPE_CHECKING, Any

import jax

from densor._common.jax_compat import is_traced

if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:
    Axes = Any

ALARM = "crimson"  # for what went wrong, in every picture


def check_axes(ax: Any) -> None:
    try:
        import matplotlib.axes
    except ImportError:
        raise ImportError("`dn.plot` needs Matplotlib: pip install matplotlib") from None
    if ax is not None and not isinstance(ax, matplotlib.axes.Axes):
        raise TypeError(f"`ax` must be one Matplotlib Axes or None, not {type(ax).__name__}.")


def axes_or_new(ax: Axes | None) -> Axes:
    """Called after all checks, so that a refusal leaves no empty figure behind."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def check_drawable(name: str, value: Any, kind: type, wanted: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"`{name}` must be {wanted}, not {type(value).__name__}.")
    check_concrete(name, value)


def check_concrete(name: str, value: Any) -> None:
    if any(map(is_traced, jax.tree.leaves(value))):
        raise ValueError(f"`{name}` is traced. Return it from jit, grad or vmap, and plot that.")


def check_single(name: str, batch_shape: tuple[int, ...]) -> None:
    if batch_shape:
        raise ValueError(f"`{name}` is a batch of shape {batch_shape}. Pick one: jax.tree.map(lambda x: x[0], {name}).")


def add_legend(ax: Axes) -> None:
    if ax.get_legend_handles_labels()[0]:
        # Unless "best" is asked for, Matplotlib warns that finding it is slow on a long curve.
        ax.legend(loc="best", fontsize="small")


def add_legend_below(ax: Axes, handles: list[Any]) -> None:
    """For a picture that fills its axes. The legend clears the ticks and the label at any size of figure."""
    from matplotlib.transforms import offset_copy

    if handles:
        drop = 4 + 16 * bool(len(ax.get_xticks())) + 16 * bool(ax.get_xlabel())
        below = offset_copy(ax.transAxes, ax.get_figure(root=True), y=-drop, units="points")
        place: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": below}
        ax.legend(handles=handles, ncols=3, fontsize="small", frameon=False, borderaxespad=0, **place)


def add_colour_bar(ax: Axes, image: Any, label: str = "") -> None:
    """An inset, which is as tall as the picture and takes no room from other axes."""
    ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.035, 1)), label=label)


def swatch(colour: str, label: str) -> Any:
    from matplotlib.patches import Patch

    return Patch(color=colour, label=label)


def add_note(ax: Axes, text: str) -> None:
    """Say why there is no curve."""
    ax.text(0.5, 0.5, text, transform=ax.transAxes, ha="center", va="center", backgroundcolor="white")
    if ax.dataLim.y0 > ax.dataLim.y1:  # nothing is drawn, so the ticks would mean nothing
        ax.set_yticks([])


def count_along_x(ax: Axes, label: str) -> None:
    from matplotlib.ticker import MaxNLocator

    ax.set_xlabel(label)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
