"""Run the whole test suite and the benchmarks on a GPU, and end with one table.

Each part runs in a process of its own, so that a crash ends only that part and this process never holds the card. The
exit status is 1 if a test failed or a benchmark section crashed.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from benchmarks.measure import header, row
from benchmarks.sections import SECTIONS

ROOT = Path(__file__).parent.parent
SETTINGS = {
    "DENSOR_CUDA": "1",  # This overrides the shell, and warns if the card is too old.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Several processes use the card at once.
    "JAX_DEFAULT_MATMUL_PRECISION": "highest",  # Otherwise references and peers round their factors to 11 bits.
    "PYTHONUNBUFFERED": "1",
}
PROBE = "import jax; d = jax.devices(); print(d[0].platform, f'jax {jax.__version__} on {len(d)} x {d[0].device_kind}')"
REFUSAL = """JAX sees no GPU here, so nothing was run.
Check that `nvidia-smi` shows one, that jax[cuda13] is installed, and that JAX_PLATFORMS and CUDA_VISIBLE_DEVICES
do not hide it. To try this command on a CPU, add --rehearse."""
REHEARSED_TESTS, REHEARSED_SECTIONS = ["tests/test_gpu_lowering.py"], ["cuda", "shortcuts", "latency"]
TEST_HOURS, SECTION_HOURS = 4, 0.5  # A part that takes longer is assumed to hang, and is killed.


class Outcome(NamedTuple):
    """A row of the final table."""

    part: str
    result: str
    details: str = ""
    failed: bool = False


def environment() -> dict[str, str]:
    return {**os.environ, **SETTINGS}


def find_device(rehearse: bool) -> str:
    """Describe JAX's devices. Exit if they are not GPUs, unless this is a rehearsal."""
    probe = subprocess.run([sys.executable, "-c", PROBE], env=environment(), capture_output=True, text=True)
    platform, _, description = probe.stdout.strip().rpartition("\n")[2].partition(" ")
    if probe.returncode or (platform != "gpu" and not rehearse):
        sys.exit(f"{probe.stderr[-2000:]}{REFUSAL}")
    return description


def run(arguments: list[str], log: Path, hours: float) -> tuple[int, str]:
    """Run a Python module, and return its exit status and output. The output is also shown as it comes, and saved."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8", "errors": "replace"}
    command = [sys.executable, "-m", *arguments]
    with subprocess.Popen(command, cwd=ROOT, env=environment(), start_new_session=True, **pipes) as child:

        def end() -> None:  # Kill its children too, since they would keep the card's memory.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)

        timer = threading.Timer(3600 * hours, end)
        timer.start()
        try:
            with log.open("w", encoding="utf-8") as file:
                for line in child.stdout:
                    print(line, end="", flush=True)
                    file.write(line)
            child.wait()
        finally:
            timer.cancel()
            end()
    return child.returncode, log.read_text("utf-8")


def describe_crash(status: int, output: str) -> str:
    """Say in one line why a process failed."""
    if status < 0:
        return "killed: out of time or memory" if status == -signal.SIGKILL else f"ended by signal {-status}"
    lines = output.strip().splitlines() or [f"exit status {status}"]
    errors = [line for line in lines if re.match(r"[\w.]+(Error|Exception)\b", line)]
    verdicts = [line for line in lines if line.startswith("The section FAILED")]
    return (errors or verdicts or lines)[-1][:160]


def package_of(case: ElementTree.Element) -> str:
    """Return the folder of tests/ that holds a test case.

    pytest reports a file that cannot be imported as a case with no class name, whose name is that of the module.
    """
    match = re.match(r"tests\.(?!test_)(\w+)", case.get("classname") or case.get("name", ""))
    return match[1] if match else "top level"


def count_tests(report: Path) -> list[Outcome]:
    counts: dict[str, Counter] = defaultdict(Counter)
    for case in ElementTree.parse(report).iter("testcase"):
        tags = {child.tag for child in case}
        kind = "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
        counts[package_of(case)][kind] += 1
    return [
        Outcome(
            f"tests: {package}",
            "FAILED" if count["failed"] else "passed" if count["passed"] else "skipped",
            ", ".join(f"{count[kind]} {kind}" for kind in ("passed", "failed", "skipped")),
            bool(count["failed"]),
        )
        for package, count in sorted(counts.items())
    ]


def run_tests(paths: list[str], workers: int, logs: Path) -> list[Outcome]:
    report = logs / "tests.xml"
    report.unlink(missing_ok=True)
    options = ["-q", "--tb=short", "--continue-on-collection-errors", f"--junitxml={report}", f"-n{workers}"]
    status, output = run(["pytest", *options, *paths], logs / "tests.log", TEST_HOURS)
    outcomes = count_tests(report) if report.exists() else []
    if status not in (0, 1) or (status and not any(outcome.failed for outcome in outcomes)):
        outcomes.append(Outcome("tests", "FAILED", f"pytest did not finish: {describe_crash(status, output)}", True))
    return outcomes


def judge_section(name: str, status: int, output: str) -> Outcome:
    part, notes = f"benchmark: {name}", re.findall(r"^Not measured: .*", output, re.MULTILINE)
    if status:
        return Outcome(part, "FAILED", ". ".join([describe_crash(status, output), *notes]), True)
    if skipped := re.search(r"^Skipped: (.*)", output, re.MULTILINE):
        return Outcome(part, "skipped", skipped[1])
    return Outcome(part, "ran", ". ".join(notes))


def run_section(name: str, logs: Path) -> Outcome:
    if reason := SECTIONS[name].not_on_gpu:
        return Outcome(f"benchmark: {name}", "left out", reason)
    return judge_section(name, *run(["benchmarks", name], logs / f"{name}.log", SECTION_HOURS))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="accept a CPU, and by default run a small subset")
    parser.add_argument("--tests", nargs="*", metavar="PATH", help="only these, or none")
    parser.add_argument("--sections", nargs="*", choices=SECTIONS, metavar="NAME", help="only these, or none")
    parser.add_argument("--workers", type=int, default=min(4, os.cpu_count() or 1), help="processes for the tests")
    parser.add_argument("--logs", type=Path, default=ROOT / "build/gpu", help="the folder for each part's output")
    options = parser.parse_args()
    if options.tests is None:
        options.tests = REHEARSED_TESTS if options.rehearse else ["tests"]
    if options.sections is None:
        options.sections = REHEARSED_SECTIONS if options.rehearse else list(SECTIONS)
    return options


def main() -> int:
    options, start = parse_arguments(), time.monotonic()
    device, logs, outcomes = find_device(options.rehearse), options.logs.resolve(), []
    logs.mkdir(parents=True, exist_ok=True)
    try:
        if options.tests:
            outcomes += run_tests(options.tests, options.workers, logs)
        for name in options.sections:
            outcomes.append(run_section(name, logs))
    except KeyboardInterrupt:
        outcomes.append(Outcome("the rest", "interrupted", failed=True))
    title = "Rehearsal" if options.rehearse else "Summary"
    print(f"\n## {title}: {device}, {(time.monotonic() - start) / 60:.0f} min. Each part's output is in {logs}\n")
    header("part", "result", "details")
    for outcome in outcomes:
        row(outcome.part, outcome.result, outcome.details.replace("|", "/"))
    return int(any(outcome.failed for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
