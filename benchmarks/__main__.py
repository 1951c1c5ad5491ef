import argparse
import os

import jax

from benchmarks import flows, training
from benchmarks.kernels import assorted, costs, log_sums
from benchmarks.mcmc import races as sampling
from benchmarks.ode import diagrams, races
from benchmarks.transport import full_size
from benchmarks.transport import races as transport
from densor.compiler.cpu.target import host

SECTIONS = {
    "logsumexp": log_sums.against_peers,
    "shortcuts": log_sums.shortcuts,
    "axes": log_sums.along_each_axis,
    "memory": costs.memory,
    "assorted": assorted.against_numpy_style,
    "latency": costs.latency,
    "sinkhorn": transport.iterations,
    "converged-clouds": transport.converged_clouds,
    "converged-grids": transport.converged_grids,
    "full-size": full_size.divergences,
    "ode": races.nonstiff,
    "stiff": races.stiff,
    "long": races.long_gradients,
    "diagrams": diagrams.draw,
    "train": training.against_a_loop,
    "mcmc": sampling.against_jax_samplers,
    "gradients": sampling.against_nutpie,
    "flows": flows.against_diffrax,
    "learning": flows.quality,
    "endurance": flows.endurance,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Print the benchmark tables.")
parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
chosen = parser.parse_args().sections or list(SECTIONS)
if unknown := set(chosen) - set(SECTIONS):
    parser.error(f"no such section: {', '.join(sorted(unknown))}")
print(f"jax {jax.__version__} on {jax.default_backend()}; {os.cpu_count()} cores of {host().cpu} with {host().name}")
for section in chosen:
    print(f"\n## {section}\n")
    SECTIONS[section]()
