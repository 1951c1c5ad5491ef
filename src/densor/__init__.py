"""densor: compute, fit and sample log-densities on JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from densor.errors import (
    DensorError,
    DensorWarning,
    ParallelError,
    ProgramError,
    SamplingError,
    SolveError,
    TrainingError,
)

if TYPE_CHECKING:
    from densor import flows, mcmc, ode, ops, plot, train, transport
    from densor.frontends.python.api import map_reduce
    from densor.frontends.python.reductions import smallest
    from densor.frontends.text.kernel import Kernel, define
    from densor.pytorch import as_torch

__version__ = "0.1.0"
__all__ = [
    "DensorError",
    "DensorWarning",
    "Kernel",
    "ParallelError",
    "ProgramError",
    "SamplingError",
    "SolveError",
    "TrainingError",
    "as_torch",
    "define",
    "flows",
    "map_reduce",
    "mcmc",
    "ode",
    "ops",
    "plot",
    "smallest",
    "train",
    "transport",
]

# Loaded on first use, so that `import densor` is cheap.
_LAZY = {
    "Kernel": "densor.frontends.text.kernel",
    "as_torch": "densor.pytorch",
    "define": "densor.frontends.text.kernel",
    "map_reduce": "densor.frontends.python.api",
    "smallest": "densor.frontends.python.reductions",
}
_PACKAGES = ("flows", "mcmc", "ode", "ops", "plot", "train", "transport")


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"densor.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'densor' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
