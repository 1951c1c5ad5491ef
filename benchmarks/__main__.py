"""Print the benchmark tables as Markdown.

Each section runs in a process of its own, so that a crash ends only that section. The exit status is 1 if any failed.
"""

import argparse
import multiprocessing
import os
import sys
import time

import jax

from benchmarks.measure import describe_hardware, describe_versions, in_new_process
from benchmarks.sections import SECTIONS

# With this flag jax 0.10 compiles a small `while` loop into one function, as jax 0.12 does by default.
WHOLE_LOOP_FLAG = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=1000000000"


def configure_peers() -> None:
    """Set the environment variables that speed the peers up. Every child process inherits them."""
    os.environ.setdefault("EQX_ON_ERROR", "off")  # This removes Diffrax's run-time checks. densor does not read it.
    flags = os.environ.get("XLA_FLAGS", "")
    if jax.__version_info__ < (0, 11) and "xla_backend_extra_options" not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} {WHOLE_LOOP_FLAG}".strip()


def run_section(name: str) -> bool:
    """Run a section in a new process, and return whether it succeeded."""
    print(f"\n## {name}\n", flush=True)
    process, start = multiprocessing.get_context("spawn").Process(target=SECTIONS[name].run), time.monotonic()
    process.start()
    process.join()
    outcome = f"FAILED with exit status {process.exitcode} after" if process.exitcode else "took"
    print(f"\nThe section {outcome} {time.monotonic() - start:.0f} s.", flush=True)
    return not process.exitcode


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
    chosen = parser.parse_args().sections or list(SECTIONS)
    if unknown := set(chosen) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    configure_peers()
    # The devices are listed in a child, so that this process never reserves a GPU's memory.
    print(f"- Hardware: {in_new_process(describe_hardware)}\n- Versions: {describe_versions()}")
    print(f"- XLA_FLAGS: {os.environ.get('XLA_FLAGS') or 'none'}")
    failed = [name for name in chosen if not run_section(name)]
    if failed:
        print(f"\nThese sections failed: {', '.join(failed)}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
