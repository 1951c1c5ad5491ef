"""The exceptions and the warning of densor, under the module name that tracebacks show."""

from densor._common.errors import (
    DensorError,
    DensorWarning,
    ParallelError,
    ProgramError,
    SamplingError,
    SolveError,
    TrainingError,
)

__all__ = [
    "DensorError", "DensorWarning", "ParallelError", "ProgramError", "SamplingError", "SolveError", "TrainingError",
]  # fmt: skip

for _name in __all__:
    globals()[_name].__module__ = __name__
