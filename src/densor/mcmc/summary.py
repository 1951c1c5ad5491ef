"""The summary table of a result. It has a row for each quantity, that is, each scalar component of the parameters."""

import dataclasses
import html
import math

import jax
import numpy as np

from densor._common import printing
from densor._common.pytrees import PyTree
from densor.mcmc.diagnostics import SplitChains, measure
from densor.mcmc.space import Space

_REPR_ROWS = 20  # A printed table of this many rows fits on one screen.
_DIAGNOSTICS = ("mcse_mean", "mcse_sd", "ess_bulk", "ess_tail", "r_hat")  # methods of `SplitChains`
_FORMATS = {"mcse_mean": ".2g", "mcse_sd": ".2g", "ess_bulk": ".0f", "ess_tail": ".0f", "r_hat": ".3f"}


def as_columns(space: Space, draws: PyTree) -> np.ndarray:
    """Return a tree of draws as one array with the axes (chain, draw, quantity)."""
    pairs = zip(space.leaves, map(np.asarray, jax.tree.leaves(draws)), strict=True)
    return np.concatenate([x.reshape(*x.shape[:2], math.prod(leaf.shape)) for leaf, x in pairs], 2, dtype=space.dtype)


def column_names(space: Space) -> list[str]:
    """Return the name of each quantity, such as theta[0]."""
    return [
        leaf.label + (str(list(index)) if index else "") for leaf in space.leaves for index in np.ndindex(leaf.shape)
    ]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """A printable table of estimates and diagnostics, with a row for each scalar component of the parameters.

    `summary["mean"]` is a column, and `summary["theta[0]", "mean"]` is one entry. To convert the table for pandas, call
    `pd.DataFrame(summary.columns, summary.names)`.
    """

    names: list[str]
    columns: dict[str, np.ndarray]

    def __getitem__(self, key: str | tuple[str, str]) -> np.ndarray | float:
        if isinstance(key, str):
            return self.columns[key]
        if key[0] not in self.names:
            raise KeyError(key[0])
        return float(self.columns[key[1]][self.names.index(key[0])])

    def __repr__(self) -> str:
        return self.table(_REPR_ROWS)

    def __str__(self) -> str:
        return self.table(len(self.names))

    def _repr_html_(self) -> str:
        """Return the table of `repr` as HTML, for a notebook."""
        head, *body = ([html.escape(cell) for cell in row] for row in self._cells(_REPR_ROWS))
        heading = "".join(f"<th>{cell}</th>" for cell in head)
        rows = "".join(f"<tr><th>{name}</th><td>{'</td><td>'.join(cells)}</td></tr>" for name, *cells in body)
        footnotes = "".join(f"<p>{note}</p>" for note in self._footnotes(_REPR_ROWS))
        return f"<table><thead><tr>{heading}</tr></thead><tbody>{rows}</tbody></table>{footnotes}"

    def table(self, rows: int) -> str:
        """Return the first `rows` rows as text."""
        cells = self._cells(rows)
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) for line in cells]
        return "\n".join(lines + self._footnotes(rows))

    def _cells(self, rows: int) -> list[tuple[str, ...]]:
        """Return the formatted cells of the heading and of the first `rows` rows."""
        columns = [["", *self.names[:rows]]]
        for name, values in self.columns.items():
            formats = [_FORMATS.get(name) or f".{digits}g" for digits in self._digits()[:rows]]
            columns.append([name, *map(format, values, formats)])
        return list(zip(*columns, strict=True))

    def _footnotes(self, rows: int) -> list[str]:
        """Return a line that counts the rows after the first `rows`, if there are any."""
        hidden = len(self.names) - rows
        return [f"... and {printing.counted(hidden, 'more row')}, which print() shows"] if hidden > 0 else []

    def _digits(self) -> list[int]:
        """Return the number of significant digits for each row.

        A mean that is far larger than its sd gets more digits, because otherwise all its quantiles would print alike.
        """
        with np.errstate(all="ignore"):
            extra = np.log10(np.abs(self.columns["mean"]) / self.columns["sd"])
        return np.clip(np.nan_to_num(extra, posinf=0) + 3, 4, 15).astype(int).tolist()


def summarise(space: Space, draws: PyTree) -> Summary:
    """Return the summary of a tree of draws. With fewer than two draws in all, every entry is NaN."""
    x = as_columns(space, draws).astype(np.float64)
    flat = x.reshape(-1, x.shape[2]) if x.shape[0] * x.shape[1] > 1 else np.full((2, x.shape[2]), np.nan)
    with np.errstate(all="ignore"):
        columns = {"mean": flat.mean(0), "sd": flat.std(0, ddof=1)}
        columns |= zip(("5%", "50%", "95%"), np.quantile(flat, (0.05, 0.5, 0.95), 0), strict=True)
    columns |= zip(_DIAGNOSTICS, measure(x, *(getattr(SplitChains, name) for name in _DIAGNOSTICS)), strict=True)
    return Summary(column_names(space), columns)
