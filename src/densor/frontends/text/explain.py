"""The report that `Kernel.explain` returns: the ranges, storage, back end and schedule of each statement."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import jax

from densor._common import jax_compat
from densor._common.arguments import default_devices
from densor.frontends.text.arguments import Signature
from densor.frontends.text.ranges import describe
from densor.frontends.text.statements import LoweredStatement
from densor.kernels.backends import dispatch
from densor.kernels.backends.cpu.backend import Native
from densor.kernels.backends.cuda.backend import Cuda
from densor.kernels.backends.cuda.trial import cards
from densor.kernels.ir.comprehension import format_comprehension
from densor.kernels.ir.program import Buffer
from densor.kernels.rewrites.fusion import FusedProgram


def platform_of(values: Sequence[object], backend: str) -> str:
    """Return the platform that a call would run on: that of a committed argument, or else JAX's default.

    The `cpu` and `cuda` back ends each run on one platform, which is returned even if this machine has no such device.
    The result "gpu" stands for any device other than a CPU, a TPU or an NVIDIA GPU.
    """
    if backend in ("cpu", "cuda"):
        return backend
    devices = [device for value in values for device in _committed_devices(value)] or default_devices()
    if devices[0] in cards():
        return "cuda"
    return devices[0].platform if devices[0].platform in ("cpu", "tpu") else "gpu"


def _committed_devices(value: object) -> set[jax.Device]:
    """Return the devices that an argument ties a call to. JAX moves an uncommitted array to the default device."""
    if isinstance(value, jax.ShapeDtypeStruct):
        is_abstract = isinstance(getattr(value.sharding, "mesh", None), jax.sharding.AbstractMesh)
        return set() if value.sharding is None or is_abstract else value.sharding.device_set
    if isinstance(value, jax.Array) and not jax_compat.is_traced(value) and value.committed:
        return value.devices()
    return set()


def _bytes(count: int) -> str:
    """Format a number of bytes, such as "1.5 KiB"."""
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def _nbytes(tensor: Buffer) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def _typed(tensor: Buffer) -> str:
    return f"{tensor.name}: {tensor.dtype}{tensor.shape}"


@dataclass
class Report:
    """The explanation of one call.

    A statement is lowered to *steps*, each of which computes one buffer. A buffer's *slot* is its number, and a step's
    *route* is a back end's plan for computing it. `ir` and `assembly` say which listings of code to add to each step.
    """

    statements: Sequence[LoweredStatement]
    fused: FusedProgram
    backend: str
    platform: str
    ir: bool = False
    assembly: bool = False

    def __post_init__(self) -> None:
        self.program = self.fused.program
        self.routes: dict[int, dispatch.Route] = {}
        for slot, comp in self.fused.steps.items():
            named = replace(comp.compact()[0], name=self.program.step_name(slot))
            self.routes[slot] = dispatch.choose(named, self.backend, self.platform)
        self.results = {tensor.slot for tensor in self.program.outputs}
        # These slots belong to run-time bounds checks, whose steps the report does not list.
        self.diagnostics = {buffer.slot for buffer in self.program.diagnostics}

    def text(self, signature: Signature) -> str:
        lines = [
            f"{self.program.name}, for the {self.platform} platform",
            f"  parameters  {', '.join(map(_typed, self.program.inputs)) or 'none'}",
            f"  sizes       {', '.join(f'{name} = {size}' for name, size in signature.sizes) or 'none'}",
            f"  results     {', '.join(map(_typed, self.program.outputs)) or 'none'}",
        ]
        if signature.half is not None:
            lines.append(f"  precision   {signature.half} is computed in float32, and returned as {signature.half}")
        for lowered in self.statements:
            lines += ["", *self._statement(lowered)]
        stored = sum(_nbytes(self.program.buffers[slot]) for slot in self.routes if slot not in self.results)
        stored += sum(_nbytes(self.program.buffers[slot]) for slot in self.fused.residuals)
        scratch = max((route.scratch_bytes for route in self.routes.values()), default=0)
        total = f"scratch memory: {_bytes(stored)} of stored temporaries, and at most {_bytes(scratch)} for one step"
        return "\n".join([*lines, "", total])

    def _statement(self, lowered: LoweredStatement) -> Iterator[str]:
        statement, result = lowered.statement, lowered.result
        yield f"line {statement.target.span.line}: {result.name} {statement.operator.text} ..."
        yield f"  ranges      {describe(lowered.ranges) or 'none'}"
        yield f"  shape       {result.dtype}{result.shape}, {_bytes(_nbytes(result))}"
        yield f"  storage     {self._storage(result.slot)}"
        for check in lowered.checks:
            yield f"  gather      axis {check.gather.axis} of {check.gather.access.text}, checked on concrete inputs"
        for slot in lowered.slots:
            if slot in self.routes and slot not in self.diagnostics:
                yield from self._step(slot)

    def _storage(self, slot: int) -> str:
        """Say whether the buffer in `slot` is returned, stored, recomputed by its readers, or not needed."""
        if slot in self.fused.inlined:
            fused = "fused: its readers recompute it"
            return f"a result, and {fused}" if slot in self.results else fused
        if slot in self.results:
            return "a result"
        return "stored" if slot in self.routes else "unused"

    def _step(self, slot: int) -> Iterator[str]:
        route = self.routes[slot]
        backend, *schedule = route.describe()
        yield f"  back end    {backend}"
        for n, line in enumerate(schedule):
            yield f"  {'' if n else 'schedule':12}{line}"
        yield f"  scratch     {_bytes(route.scratch_bytes)}"
        names = [tensor.name for tensor in self.program.buffers]
        # Name the slots of the residuals too. A residual is the stored rounding error of a logsumexp, and buffer n has
        # its residual in slot len(buffers) + n.
        names += [f"residual of {name}" for name in names]
        if self.ir:
            yield from _listing("\n".join(format_comprehension(self.fused.steps[slot], names[slot], names)))
        route = route.main if isinstance(route, dispatch.Steps) else route
        if self.ir and isinstance(route, Native | Cuda):
            yield from _listing(route.llvm_ir())
        if self.assembly and isinstance(route, Native | Cuda):
            yield from _listing(route.assembly())


def _listing(code: str) -> list[str]:
    """Return a blank line, and then the lines of `code` indented."""
    return ["", *(f"    {line}" for line in code.splitlines())]
