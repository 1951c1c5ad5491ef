"""What `sample` returns, and how a run on the host becomes that."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from densor._common import printing
from densor._common.arguments import as_count
from densor._common.errors import warn
from densor.mcmc import finish, pool, problems
from densor.mcmc.chain import Chain
from densor.mcmc.compiled import Compiled, on_host
from densor.mcmc.dynamics import Stats
from densor.mcmc.schedule import Schedule
from densor.mcmc.space import Space, distinct_names
from densor.mcmc.summary import Summary, as_columns, summarise

_ARVIZ_NAMES = {"log_prob": "lp", "num_steps": "n_steps"}
_NAMES_WIDTH = 40  # characters


@dataclasses.dataclass(frozen=True)
class Run:
    """All that is needed to go on."""

    schedule: Schedule
    compiled: Sequence[Compiled]
    chains: Sequence[Chain]
    finisher: finish.Finisher
    progress: bool | None


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Samples:
    """The result of `sample`. As a pytree it is `draws`, `stats` and `trace`.

    Attributes:
        draws: A tree like `init` in the constrained space, with the leading axes (chain, draw).
        stats: Arrays of (chain, draw): "is_accepted", "diverging", "num_steps", "step_size", "energy", "log_prob",
            "acceptance_rate" and "max_energy_error".
        trace: What `trace_fn` returned, with the same leading axes.
        warnings: The text of each warning about the draws.
        interrupted: Whether Ctrl-C ended the run.
    """

    draws: Any
    stats: dict[str, Any]
    trace: Any
    _space: Space
    warnings: tuple[str, ...] = ()
    interrupted: bool = False
    _run: Run | None = None

    @property
    def metric_kinds(self) -> list[str]:
        """The metric that each chain ended with: "diagonal", "dense", or such as "low_rank (3)"."""
        ranks = [int(chain.metric.rank) for chain in self._resumable("metric_kinds").chains]
        return [{self._space.size: "dense", 0: "diagonal"}.get(rank, f"low_rank ({rank})") for rank in ranks]

    @property
    def restarted(self) -> list[int]:
        """The chains that were restarted in the warm-up, from a mode with far less weight than another chain's."""
        return [chain.index for chain in self._resumable("restarted").chains if chain.restarted]

    def summary(self) -> Summary:
        """The mean, sd, quantiles, Monte Carlo errors, effective sample sizes and R-hat of each number."""
        return summarise(self._space, self._single().draws)

    def as_matrix(self) -> np.ndarray:
        """A row for each draw of every chain, and a column for each row of `summary()`."""
        columns = as_columns(self._space, self._single().draws)
        return columns.reshape(-1, columns.shape[-1])

    def resume(self, num_draws: int, *, progress: bool | None = None) -> "Samples":
        """A new result with `num_draws` more in each chain: the same as if they had been asked for at first."""
        run = self._resumable("resume")
        total = self.stats["energy"].shape[1] + as_count("num_draws", num_draws, 1)
        schedule = dataclasses.replace(run.schedule, num_draws=total)
        with on_host(run.compiled[0].x64):
            return complete(
                dataclasses.replace(run, schedule=schedule, progress=run.progress if progress is None else progress)
            )

    def to_arviz(self) -> Any:
        """The draws and statistics as ArviZ's data, with the trace in the posterior group.

        A name that is taken, such as "chain" or "draw", gets an underscore appended. From ArviZ 1.0 on, a name cannot
        hold "/", which becomes ".".
        """
        try:
            import arviz
        except ImportError:
            raise ImportError("`to_arviz` needs ArviZ: pip install arviz") from None
        before_1_0 = arviz.__version__.startswith("0.")
        traced = jax.tree.leaves_with_path({"trace": self._single().trace})
        labels = [leaf.label for leaf in self._space.leaves]
        labels += [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in traced]
        names = distinct_names(labels if before_1_0 else [x.replace("/", ".") for x in labels], ("chain", "draw"))
        posterior = dict(zip(names, map(np.asarray, jax.tree.leaves((self.draws, self.trace))), strict=True))
        # These are ArviZ's own names for the axes, unless a variable has one of them.
        dims = {
            name: distinct_names([f"{name}_dim_{axis}" for axis in range(x.ndim - 2)], names)
            for name, x in posterior.items()
        }
        stats = {_ARVIZ_NAMES.get(name, name): np.asarray(x) for name, x in self.stats.items()}
        if before_1_0:
            groups = {
                "posterior": arviz.dict_to_dataset(posterior, dims=dims),
                "sample_stats": arviz.dict_to_dataset(stats),
            }
            return arviz.InferenceData(**groups)
        data = arviz.from_dict({"posterior": posterior}, dims=dims)
        data["sample_stats"] = arviz.dict_to_dataset(stats)  # apart, since a variable may have a statistic's name
        return data

    def __repr__(self) -> str:
        diverging = self.stats["diverging"]
        reason = printing.why_no_values(diverging)
        shape: tuple[int, ...] = getattr(diverging, "shape", ())
        if len(shape) < 2:  # taken apart by `tree.map`
            return printing.one_line(self, self._names(), reason)
        size = f"{printing.counted(shape[-2], 'chain')} of {printing.counted(shape[-1], 'draw')} of {self._names()}"
        diverged = reason or (f"{count} diverged" if (count := np.count_nonzero(diverging)) else "")
        warnings = printing.counted(len(self.warnings), "warning") * bool(self.warnings)
        return printing.one_line(
            self, printing.format_batch(shape[:-2]), size, diverged, warnings, "interrupted" * self.interrupted
        )

    def _names(self) -> str:
        """The first few that fit on a line."""
        labels = [leaf.label for leaf in self._space.leaves]
        shown = max(1, int(np.sum(np.cumsum([len(label) + 2 for label in labels]) <= _NAMES_WIDTH)))
        return ", ".join(labels[:shown]) + f" and {len(labels) - shown} more" * (len(labels) > shown)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_run": None}  # compiled code belongs to its process

    def _single(self) -> "Samples":
        if np.ndim(self.stats["energy"]) != 2:
            raise ValueError("This is a batch of results. Pick one: jax.tree.map(lambda x: x[0], result).")
        return self

    def _resumable(self, what: str) -> Run:
        if self._run is None:
            raise ValueError(f"`{what}` needs a result straight from `sample`, not one from jit, vmap or a pickle.")
        return self._run


jax.tree_util.register_pytree_node(
    Samples, lambda r: ((r.draws, r.stats, r.trace), r._space), lambda space, fields: Samples(*fields, space)
)


def complete(run: Run) -> Samples:
    """Run the chains to the end of their schedule, and warn of what is wrong."""
    schedule, space = run.schedule, run.schedule.program.space
    chains = pool.run(run.chains, run.compiled, schedule, run.progress)
    count = min(schedule.num_draws, *(sum(map(len, chain.draws)) for chain in chains))
    x = _stacked([chain.draws for chain in chains], count, space.size, space.dtype)
    rows = _stacked([chain.stats for chain in chains], count * schedule.thin, len(Stats._fields), space.dtype)
    draws, stats, trace = run.finisher(x, finish.named_stats(rows, schedule.thin))
    messages = problems.find(schedule, draws, x, finish.named_stats(rows, 1)) if count else []
    interrupted = count < schedule.num_draws
    if interrupted:
        messages.insert(
            0, f"Sampling was interrupted with {count} of {schedule.num_draws} draws a chain. `resume` goes on."
        )
    for message in messages:
        warn(message)
    return Samples(draws, stats, trace, space, tuple(messages), interrupted, dataclasses.replace(run, chains=chains))


def _stacked(parts: list[tuple[np.ndarray, ...]], count: int, width: int, dtype: np.dtype) -> np.ndarray:
    stacked = np.empty((len(parts), count, width), dtype)
    for n, chain in enumerate(parts if count else ()):
        stacked[n] = np.concatenate(chain)[:count]
    return stacked
