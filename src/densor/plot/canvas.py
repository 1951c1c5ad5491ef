"""The argument checks, legends and notes that the pictures have in common.

Matplotlib is imported only when something is drawn, so that `from densor import *` works without it.
"""

from typing import TYPE_CHECKING, Any

import jax

from densor._common.jax_compat import is_traced

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable
else:
    Artist = Axes = ScalarMappable = Any

FAILURE_COLOUR = "crimson"  # Every picture marks what went wrong in this colour.


def check_axes(ax: object) -> None:
    """Raise if Matplotlib is not installed, or if `ax` is neither one `Axes` nor None."""
    try:
        import matplotlib.axes
    except ImportError:
        raise ImportError("`dn.plot` needs Matplotlib: pip install matplotlib") from None
    if ax is not None and not isinstance(ax, matplotlib.axes.Axes):
        raise TypeError(f"`ax` must be one Matplotlib Axes or None, not {type(ax).__name__}.")


def axes_or_new(ax: Axes | None) -> Axes:
    """Return `ax`, or the axes of a new figure. Call this after all checks, so that an error leaves no empty figure."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def check_drawable(name: str, value: object, kind: type, wanted: str) -> None:
    """Raise unless `value` is an instance of `kind` that holds no tracers. `wanted` describes `kind` in the error."""
    if not isinstance(value, kind):
        raise TypeError(f"`{name}` must be {wanted}, not {type(value).__name__}.")
    check_concrete(name, value)


def check_concrete(name: str, value: object) -> None:
    if any(map(is_traced, jax.tree.leaves(value))):
        raise ValueError(f"`{name}` is traced. Return it from jit, grad or vmap, and plot that.")


def check_unbatched(name: str, batch_shape: tuple[int, ...]) -> None:
    if batch_shape:
        raise ValueError(f"`{name}` is a batch of shape {batch_shape}. Pick one: jax.tree.map(lambda x: x[0], {name}).")


def add_legend(ax: Axes) -> None:
    """Add a legend inside the axes, if any curve has a label."""
    if ax.get_legend_handles_labels()[0]:
        # "best" is the default, but naming it stops Matplotlib's warning that finding the best place is slow.
        ax.legend(loc="best", fontsize="small")


def add_legend_below(ax: Axes, handles: list[Artist]) -> None:
    """Add a legend under the axes, where it cannot hide the picture.

    Its distance from the axes is in typographic points, as font sizes are, so it stays below the ticks and the x label
    at any size of figure.
    """
    from matplotlib.transforms import offset_copy

    if handles:
        # Leave a gap of 4 points, and 16 each for the tick labels and the x label.
        drop = 4 + (16 if len(ax.get_xticks()) else 0) + (16 if ax.get_xlabel() else 0)
        below = offset_copy(ax.transAxes, ax.get_figure(root=True), y=-drop, units="points")
        place: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": below}
        ax.legend(handles=handles, ncols=3, fontsize="small", frameon=False, borderaxespad=0, **place)


def add_colour_bar(ax: Axes, image: ScalarMappable, label: str = "") -> None:
    """Add a colour bar as an inset, so that it is as tall as the picture and takes no room from other axes."""
    ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.035, 1)), label=label)


def legend_patch(colour: str, label: str) -> Artist:
    """Return a legend entry that explains one colour."""
    from matplotlib.patches import Patch

    return Patch(color=colour, label=label)


def add_note(ax: Axes, text: str) -> None:
    """Write `text` in the middle of the axes, to say why there is no curve."""
    ax.text(0.5, 0.5, text, transform=ax.transAxes, ha="center", va="center", backgroundcolor="white")
    if ax.dataLim.y0 > ax.dataLim.y1:  # Nothing is drawn, so the ticks would mean nothing.
        ax.set_yticks([])


def set_integer_x_axis(ax: Axes, label: str) -> None:
    """Label the x axis, and put its ticks only at whole numbers."""
    from matplotlib.ticker import MaxNLocator

    ax.set_xlabel(label)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
