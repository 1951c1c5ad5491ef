"""Count the machine instructions in the inner loops of the CUDA kernels, with NVIDIA's assembler and no GPU."""

import collections
import importlib.util
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import densor as dn
from benchmarks.kernels.logsumexp import CLOUD, CONV
from benchmarks.measure import header, row
from densor.runtime import ptx_launch

ARCHITECTURES = ("sm_80", "sm_90")


class Assembled(NamedTuple):
    report: str  # what ptxas printed
    code: str  # the disassembly, if it was asked for


def tool(name: str) -> Path | None:
    """Return the path of a program in NVIDIA's wheels, or None if it is not installed, as on macOS."""
    spec = importlib.util.find_spec("nvidia")
    folders = spec.submodule_search_locations or () if spec else ()
    return next((path for folder in folders for path in sorted(Path(folder).glob(f"*/bin/{name}"))), None)


def _run(name: str, *arguments: str | Path) -> str:
    done = subprocess.run([tool(name) or name, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{name} failed: {done.stderr}")
    return done.stdout + done.stderr


def assemble(ptx: str, architecture: str, disassemble: bool = False) -> Assembled:
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        report = _run("ptxas", "-v", f"-arch={architecture}", source, "-o", binary)
        return Assembled(report, _run("nvdisasm", "-c", binary) if disassemble else "")


def kernels_of(function: Callable[..., object], *shapes: tuple[int, ...]) -> list[str]:
    """Return the PTX of each kernel that a function of float32 arrays launches."""
    with mock.patch.object(ptx_launch, "call", wraps=ptx_launch.call) as call:
        traced = jax.jit(lambda *args: function(*args)).trace(*(jax.ShapeDtypeStruct(s, np.float32) for s in shapes))
        traced.lower(lowering_platforms=("cuda",))
    return [ptx_launch.ptx(each.args[0].llvm_ir) for each in call.call_args_list]


def headline_kernels() -> Iterator[tuple[str, str]]:
    workloads = {"conv": (CONV, (256 * 256, 256), (511,)), "cloud": (CLOUD, (200_000, 3), (200_000, 3), (200_000,))}
    for name, (source, *shapes) in workloads.items():
        kernel = dn.define(source, backend="cuda")
        gradient = jax.grad(lambda *args, kernel=kernel: jnp.sum(kernel(*args) ** 2))
        yield from zip((name, f"{name}, backward pass"), kernels_of(gradient, *shapes), strict=True)


def _inner_loop(code: str) -> list[str]:
    """Return the instructions of the shortest loop that has an exponential in it."""
    lines = re.findall(r"^(\.L_x_\d+):|/\*[0-9a-f]{4}\*/\s+(.*?);", code, re.MULTILINE)
    labels = {label: n for n, (label, _) in enumerate(lines) if label}
    jumps = ((n, re.search(r"BRA.*\((\.L_x_\d+)\)", text)) for n, (_, text) in enumerate(lines))
    loops = [[text for _, text in lines[labels[to[1]] : n + 1] if text] for n, to in jumps if to]
    return min((loop for loop in loops if any("MUFU.EX2" in text for text in loop)), key=len)


def _usual_path(code: str) -> list[str]:
    """Return the inner loop without the rarely taken branch in which a logsumexp updates its shift."""
    loop = _inner_loop(code)
    start, stop = (next((n for n, text in enumerate(loop) if name in text), None) for name in ("BRA", "BSYNC"))
    return loop[: start + 1] + loop[stop:] if start and stop and start < stop else loop


def _counted(instructions: Sequence[str]) -> collections.Counter:
    return collections.Counter(re.sub(r"^@\S+ ", "", text).split()[0].split(".")[0] for text in instructions)


def per_term() -> None:
    if not (tool("ptxas") and tool("nvdisasm")):
        print("Skipped: NVIDIA's ptxas and nvdisasm are not installed.")
        return
    header("kernel", "for", "instructions a term", "when the shift moves", "shared loads", "registers", "local memory")
    for name, ptx in headline_kernels():
        for architecture in ARCHITECTURES:
            report, code = assemble(ptx, architecture, disassemble=True)
            usual, full = _counted(_usual_path(code)), _counted(_inner_loop(code))
            terms = usual["MUFU"]  # Each term takes one ex2.
            counts = [f"{count / terms:.1f}" for count in (usual.total(), full.total(), usual["LDS"])]
            registers, local = (re.search(rf"(\d+) {what}", report)[1] for what in ("registers", "bytes stack frame"))
            row(name, architecture, counts[0], counts[1] if usual != full else "", counts[2], registers, f"{local} B")
