"""Count the machine instructions in the inner loops of the CUDA kernels, with NVIDIA's assembler and no GPU."""

import importlib.util
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import breadth_first_order

import densor as dn
from benchmarks.kernels.logsumexp import CLOUD, CONV
from benchmarks.kernels.sweep import GAUSSIAN_SUM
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


# For each workload, its source, the width of the points if tensor cores take them, and the shapes of its arguments.
WORKLOADS = {
    "conv": (CONV, 0, [(256 * 256, 256), (511,)]),
    "cloud, 200,000 x 3": (CLOUD, 0, [(200_000, 3), (200_000, 3), (200_000,)]),
    "Gaussian sum, 200,000 x 3": (GAUSSIAN_SUM, 0, [(200_000, 3)] * 3),
    "cloud, 50,000 x 64": (CLOUD, 64, [(50_000, 64), (50_000, 64), (50_000,)]),
    "cloud, 20,000 x 512": (CLOUD, 512, [(20_000, 512), (20_000, 512), (20_000,)]),
}


def kernels_with_exponentials(workload: str) -> list[str]:
    """Return the PTX of a workload's forward kernel, and of the kernel for the gradient of its first argument."""
    source, _, shapes = WORKLOADS[workload]
    kernel = dn.define(source, backend="cuda")
    gradient = jax.grad(lambda *args: jnp.sum(kernel(*args) ** 2))
    return [ptx for ptx in kernels_of(gradient, *shapes) if "ex2.approx" in ptx]


class Listing:
    """The disassembled instructions of a kernel, and the places to which each can pass control."""

    def __init__(self, code: str) -> None:
        self.texts: list[str] = []
        labels = {}
        for label, text in re.findall(r"^(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/\s+(.*?);", code, re.MULTILINE):
            if label:
                labels[label] = len(self.texts)
            else:
                self.texts.append(text)
        edges = []
        for n, text in enumerate(self.texts):
            edges += [(n, labels[label]) for label in re.findall(r"BRA.*\((\.L_x_\d+)\)", text)]
            if not re.match(r"BRA `|EXIT|RET", text):  # These are unconditional.
                edges.append((n, n + 1))
        size = len(self.texts) + 1
        self.graph = csr_matrix((np.ones(len(edges)), tuple(np.transpose(edges))), (size, size))
        self.back_edges = [(end, start) for end, start in edges if start < end]

    def _shortest_path(self, start: int, end: int) -> list[int]:
        """Return the instructions after `start` up to `end`, or [] if control cannot pass that way."""
        _, before = breadth_first_order(self.graph, start)
        path = [end]
        while path[-1] >= 0 and path[-1] != start:
            path.append(before[path[-1]])
        return path[-2::-1] if path[-1] == start else []

    def count(self, path: Sequence[int], prefix: str) -> int:
        return sum(re.sub(r"^@\S+ ", "", self.texts[n]).startswith(prefix) for n in path)

    def loops(self, prefix: str) -> list[list[int]]:
        """Return the usual path round each loop that has a certain instruction on that path, the shortest first.

        The usual path is the shortest, so it skips rare work such as moving a logsumexp's shift.
        """
        paths = ([start, *self._shortest_path(start, end)] for end, start in self.back_edges)
        return sorted((path for path in paths if self.count(path, prefix)), key=len)

    def main_loop(self, width: int) -> list[int]:
        """Return the loop over whole groups of terms.

        It is the shortest with over half of the most exponentials. An enclosing loop has a few more, and a loop for
        leftovers or for rare cases has far fewer.
        """
        loops = [loop for loop in self.loops("MUFU.EX2") if not width or self.count(loop, "HMMA")]
        counts = [self.count(loop, "MUFU.EX2") for loop in loops]
        return next(loop for loop, count in zip(loops, counts, strict=True) if 2 * count > max(counts))

    def per_term(self, width: int) -> tuple[float, float]:
        """Return the instructions for each term, and how many of those are matrix instructions.

        Each term has one `ex2`. Very wide points have a loop over their coordinates inside the loop over the terms.
        """
        loop = self.main_loop(width)
        terms, total, matrix = self.count(loop, "MUFU.EX2"), len(loop), self.count(loop, "HMMA")
        for inner in self.loops("HMMA.16816"):
            if set(inner) < set(loop):
                # An instruction takes 16 coordinates for 4 terms of each thread, and there are three products.
                repeats = terms * 3 * width / (16 * 4) / self.count(inner, "HMMA") - 1
                total, matrix = total + repeats * len(inner), matrix + repeats * self.count(inner, "HMMA")
        return total / terms, matrix / terms


def per_term() -> None:
    if not (tool("ptxas") and tool("nvdisasm")):
        print("Skipped: NVIDIA's ptxas and nvdisasm are not installed.")
        return
    header("kernel", "instructions a term", "of which `mma`", "registers", "local memory")
    for workload, (_, width, _) in WORKLOADS.items():
        for name, ptx in zip((workload, "its backward pass"), kernels_with_exponentials(workload), strict=True):
            report, code = assemble(ptx, ARCHITECTURES[-1], disassemble=True)
            total, matrix = Listing(code).per_term(width)
            registers, local = (re.search(rf"(\d+) {what}", report)[1] for what in ("registers", "bytes stack frame"))
            row(name, f"{total:.1f}", f"{matrix:.1f}" if matrix else "", registers, f"{local} B")
