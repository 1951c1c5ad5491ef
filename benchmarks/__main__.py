import argparse
import os

import jax

from benchmarks.sections import SECTIONS
from densor.llvm.target import host

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Print the benchmark tables.")
parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
chosen = parser.parse_args().sections or list(SECTIONS)
if unknown := set(chosen) - set(SECTIONS):
    parser.error(f"no such section: {', '.join(sorted(unknown))}")
device = jax.devices()[0].device_kind
print(f"jax {jax.__version__} on {device}; {os.cpu_count()} cores of {host().cpu} with {host().name}")
for section in chosen:
    print(f"\n## {section}\n")
    SECTIONS[section].run()
