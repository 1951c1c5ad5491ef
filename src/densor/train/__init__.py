"""Data-parallel training that skips non-finite steps, resumes after a crash, and says what went wrong."""

from densor.train.api import fit
from densor.train.guard import ApplyIfFiniteState, apply_if_finite
from densor.train.moments import batch_moments
from densor.train.parallel import Parallel
from densor.train.result import FitResult

__all__ = ["ApplyIfFiniteState", "FitResult", "Parallel", "apply_if_finite", "batch_moments", "fit"]
