"""HMC and NUTS on any differentiable JAX log-density, in one call that says when its draws cannot be trusted."""

from densor.mcmc.adaptation import SimpleStepSizeAdaptation, WindowAdaptation
from densor.mcmc.api import sample
from densor.mcmc.constraints import corr_cholesky, interval, ordered, positive, positive_ordered, simplex
from densor.mcmc.diagnostics import ess_bulk, ess_tail, mcse_mean, mcse_sd, r_hat
from densor.mcmc.hmc import HMC
from densor.mcmc.kernel import State
from densor.mcmc.nuts import NUTS
from densor.mcmc.result import Samples
from densor.mcmc.summary import Summary

__all__ = [
    "HMC", "NUTS", "Samples", "SimpleStepSizeAdaptation", "State", "Summary", "WindowAdaptation", "corr_cholesky",
    "ess_bulk", "ess_tail", "interval", "mcse_mean", "mcse_sd", "ordered", "positive", "positive_ordered", "r_hat",
    "sample", "simplex",
]  # fmt: skip
