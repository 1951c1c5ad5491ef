"""The sections by name. Each is imported only when it runs, so one does not need another's peers."""

import importlib
import importlib.util
from typing import NamedTuple


class Section(NamedTuple):
    module: str
    function: str
    peers: tuple[str, ...] = ()  # the packages that it imports on any device
    not_on_gpu: str = ""  # the reason, if it is left out there

    def missing(self) -> list[str]:
        return [name for name in self.peers if importlib.util.find_spec(name) is None]

    def run(self) -> None:
        if missing := self.missing():
            print(f"Skipped: not installed: {', '.join(missing)}.")
        else:
            getattr(importlib.import_module(f"benchmarks.{self.module}"), self.function)()


SECTIONS = {
    "cuda": Section("kernels.cuda", "against_peers"),
    "instructions": Section("kernels.instructions", "per_term"),
    "logsumexp": Section("kernels.log_sums", "against_peers", (), "its peers are tuned for a CPU; see `cuda`"),
    "shortcuts": Section("kernels.log_sums", "shortcuts", (), "they belong to the `cpu` back end"),
    "axes": Section("kernels.log_sums", "along_each_axis"),
    "memory": Section("kernels.costs", "memory"),
    "assorted": Section("kernels.assorted", "against_numpy_style"),
    "latency": Section("kernels.costs", "latency"),
    "sinkhorn": Section("transport.races", "iterations", ("ott",)),
    "converged-clouds": Section("transport.races", "converged_clouds", ("ott",)),
    "converged-grids": Section("transport.races", "converged_grids", ("ott",)),
    "full-size": Section("transport.full_size", "divergences"),
    "ode": Section("ode.races", "nonstiff", ("diffrax",)),
    "control": Section("ode.races", "error_control", ("diffrax",)),
    "stiff": Section("ode.races", "stiff", ("diffrax",)),
    "long": Section("ode.races", "long_gradients", ("diffrax",), "a million tiny steps would time only the launches"),
    "diagrams": Section("ode.diagrams", "draw", ("diffrax", "matplotlib"), "tiny solves would time only the launches"),
    "train": Section("training", "against_a_loop"),
    "tracing": Section("mcmc.races", "tracing_again"),
    "mcmc": Section("mcmc.races", "against_jax_samplers", ("blackjax", "numpyro")),
    "gradients": Section("mcmc.races", "against_nutpie", ("nutpie",), "its counts do not depend on the device"),
    "flows": Section("flows", "against_diffrax", ("diffrax",)),
    "learning": Section("flows", "quality"),
    "endurance": Section("flows", "endurance"),
}
