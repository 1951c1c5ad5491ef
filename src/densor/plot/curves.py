"""Line plots of the course of a computation: the steps of a solve, the losses of a training run, and MCMC chains."""

import difflib

import jax
import numpy as np

from densor.mcmc import Samples, ess_bulk, r_hat
from densor.mcmc.summary import column_names
from densor.ode import Solution, Status
from densor.plot import canvas
from densor.plot.canvas import FAILURE_COLOUR, Artist, Axes
from densor.train import FitResult

# These numbers were chosen by hand, for legibility.
_MAX_STEP_MARKERS = 200  # With more points than this, the dots would merge into a thick line.
_MAX_LOSS_MARKERS = 50
# Losses get a log scale if the largest is over this many times the smallest, which a linear scale would flatten.
# A log scale cannot show a loss of 0 or less. If there is one, the scale is "symlog" when the largest absolute value is
# over this many times the median absolute value.
_WIDE_RANGE = 30
_MAX_SUGGESTED_NAMES = 8
# None of these can be mistaken for `FAILURE_COLOUR`, which marks the draws whose MCMC transition diverged.
_CHAIN_COLOURS = ("tab:blue", "tab:olive", "tab:green", "tab:purple", "tab:cyan", "tab:gray")


def steps(solution: Solution, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw the size of each accepted step against the time at which it ends, and mark a failure or an event.

    Args:
        solution: The result of a solve with `saveat=SaveAt(steps=True)` or `SaveAt(dense=True)`. A solve that fails
            returns a result only with `throw=False` or `throw="warn"`.
        label: The curve's name in the legend, for several solves on one `ax`.
        ax: The axes to draw on. By default, those of a new figure.
    """
    canvas.check_axes(ax)
    canvas.check_drawable("solution", solution, Solution, "what dn.ode.solve returns")
    canvas.check_unbatched("solution", np.shape(solution.ok))
    ts = solution._step_times()
    if ts is None:
        raise ValueError(
            "`solution` does not hold its steps. Pass saveat=dn.ode.SaveAt(steps=True) to solve, or "
            "SaveAt(ts, dense=True) to keep your save times. To see a failure, also pass throw=False."
        )
    ax = canvas.axes_or_new(ax)
    ax.plot(ts[1:], np.abs(np.diff(ts)), marker="." if len(ts) <= _MAX_STEP_MARKERS else "", linewidth=1, label=label)
    ax.set(xlabel="t, solved from right to left" if ts[-1] < ts[0] else "t", ylabel="step size")
    if len(ts) > 1:
        _set_step_scale(ax, ts)
    else:
        canvas.add_note(ax, "no step was accepted")
    _mark_end(ax, solution, label)
    canvas.add_legend(ax)
    return ax


def _set_step_scale(ax: Axes, ts: np.ndarray) -> None:
    """Use a log scale, and widen the view to include the start of the solve and about a decade of step sizes.

    If the steps were all of one size, Matplotlib would otherwise zoom in until their rounding errors filled the view.
    """
    sizes = np.abs(np.diff(ts))
    middle = np.median(sizes[sizes > 0]) if sizes.any() else 1.0
    ax.update_datalim([(ts[0], middle / 3), (ts[0], middle * 3)])
    ax.set_yscale("log", nonpositive="mask")
    ax.autoscale_view()


def _mark_end(ax: Axes, solution: Solution, label: str | None) -> None:
    """Draw a vertical line where the solve stopped early: grey if the user's event stopped it, and red if it failed."""
    if solution.status != Status.SUCCESS:
        t = float(solution.t1)
        text = f"{Status(int(solution.status)).name} at t = {t:.6g}"
        colour = "grey" if solution.ok else FAILURE_COLOUR
        ax.axvline(t, color=colour, linestyle="--", linewidth=1, zorder=1, label=f"{label}: {text}" if label else text)


def losses(result: FitResult, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw the loss of each training step, except that a step that `fit` skipped gets a red tick along the top.

    The scale is logarithmic where a linear one would flatten the curve. `ax.set_yscale` changes it.

    Args:
        result: What `fit` returns, or hands to its callback.
        label: The curve's name in the legend, for several runs on one `ax`.
        ax: The axes to draw on. By default, those of a new figure.
    """
    canvas.check_axes(ax)
    canvas.check_drawable("result", result, FitResult, "what dn.train.fit returns")
    ax = canvas.axes_or_new(ax)
    applied = np.flatnonzero(~result.skipped)
    marker = "." if len(applied) <= _MAX_LOSS_MARKERS else ""
    ax.plot(applied, result.losses[applied].astype(np.float64), marker=marker, linewidth=1, label=label)
    if not len(applied):
        canvas.add_note(ax, "every step was skipped" if result.step else "no step was taken")
    _mark_skipped(ax, result, label)
    _set_loss_scale(ax)
    canvas.set_integer_x_axis(ax, "step")
    ax.set_ylabel("loss")
    canvas.add_legend(ax)
    return ax


def _mark_skipped(ax: Axes, result: FitResult, label: str | None) -> None:
    if len(skipped := np.flatnonzero(result.skipped)):
        text = f"{len(skipped)} of {result.step} steps skipped"
        text = f"{label}: {text}" if label else text
        along_top = ax.get_xaxis_transform()
        ax.plot(skipped, np.full(len(skipped), 0.98), "|", color=FAILURE_COLOUR, ms=9, transform=along_top, label=text)


def _set_loss_scale(ax: Axes) -> None:
    """Choose the y scale from all the curves on `ax`, so that a log scale hides no negative loss of another run."""
    # Only the lines in data coordinates are losses. The ticks of skipped steps are a line too, but their y is a
    # fraction of the axes' height.
    values = np.concatenate([line.get_ydata() for line in ax.lines if line.get_transform() is ax.transData])
    if not len(values := values[np.isfinite(values)]):
        return
    if values.min() > 0:
        ax.set_yscale("log" if values.max() > _WIDE_RANGE * values.min() else "linear")
    elif 0 < _WIDE_RANGE * (typical := np.median(np.abs(values))) < np.abs(values).max():
        ax.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(typical)))
    else:
        ax.set_yscale("linear")


def chains(result: Samples, name: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw a trace plot of one quantity in every chain, with a red dot on each draw whose transition diverged.

    Args:
        result: What `sample` returns.
        name: A row of `result.summary()`, such as "mu" or "theta[0]", or a key of `result.stats`, such as "log_prob".
            By default, the first row.
        ax: The axes to draw on. By default, those of a new figure.
    """
    canvas.check_axes(ax)
    canvas.check_drawable("result", result, Samples, "what dn.mcmc.sample returns")
    canvas.check_unbatched("result", np.shape(result.stats["diverging"])[:-2])
    name, values = _select_values(result, name)
    ax = canvas.axes_or_new(ax)
    handles = _draw_chains(ax, values)
    chain, draw = np.nonzero(np.asarray(result.stats["diverging"]))
    if len(draw):
        text = f"{len(draw)} of {values.size} diverged"
        size = 7 if len(draw) < values.size / 20 else 3  # Many large dots would hide the chains.
        handles += ax.plot(draw, values[chain, draw], ".", color=FAILURE_COLOUR, markersize=size, label=text)
    if not values.size:
        canvas.add_note(ax, "there are no draws")
    canvas.set_integer_x_axis(ax, "draw")
    ax.set(ylabel=name, title=_diagnostics_title(values))
    canvas.add_legend_below(ax, handles)
    return ax


def _select_values(result: Samples, name: object) -> tuple[str, np.ndarray]:
    """Return the name to plot, and its values in an array of shape (chains, draws).

    If `name` is both a row of the summary and a key of `result.stats`, the row is used.
    """
    names = column_names(result._space)
    name = names[0] if name is None else name
    if not isinstance(name, str):
        raise TypeError(f"`name` must be a string, such as {names[0]!r}, not {name!r:.80}.")
    if name in names:
        return name, _column(result, names.index(name))
    if name in result.stats:
        return name, np.asarray(result.stats[name], np.float64)
    close = [each for each in names if each.startswith(f"{name}[")] or difflib.get_close_matches(name, names) or names
    shown = ", ".join(map(repr, close[:_MAX_SUGGESTED_NAMES])) + (", ..." if len(close) > _MAX_SUGGESTED_NAMES else "")
    raise ValueError(f"`name` must be a row of summary() or a key of stats, not {name!r}. Try {shown}.")


def _column(result: Samples, row: int) -> np.ndarray:
    """Return the draws of the quantity in this `row` of the summary, without converting the other quantities."""
    leaves = zip(result._space.leaves, jax.tree.leaves(result.draws), strict=True)
    draws, index = [(draws, index) for leaf, draws in leaves for index in np.ndindex(leaf.shape)][row]
    return np.asarray(draws)[(..., *index)].astype(np.float64)


def _draw_chains(ax: Axes, values: np.ndarray) -> list[Artist]:
    """Draw the chains. Return the lines for the legend: all if each has its own colour, and otherwise the first."""
    few = len(values) <= len(_CHAIN_COLOURS)
    alpha = 0.8 if few else 0.45
    marker = "." if values.shape[1] < 30 else ""
    lines: list[Artist] = []
    for n, chain in enumerate(values):
        label = f"chain {n}" if few else f"{len(values)} chains"
        colour = _CHAIN_COLOURS[n % len(_CHAIN_COLOURS)]
        lines += ax.plot(chain, color=colour, label=label, linewidth=0.7, alpha=alpha, marker=marker)
    return lines if few else lines[:1]


def _diagnostics_title(values: np.ndarray) -> str:
    """Return the R-hat and ESS as text, or an empty string if the chains are constant, too short or not finite."""
    rhat = float(r_hat(values)) if values.size else np.nan
    return "" if np.isnan(rhat) else f"R-hat {rhat:#.4g}, bulk ESS {float(ess_bulk(values)):.0f}"
