"""The text of `Kernel.explain`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from densor._common import jax_compat
from densor._common.arguments import default_devices
from densor.frontends.text.arguments import Signature
from densor.frontends.text.plan import Plan, Summary
from densor.frontends.text.ranges import describe
from densor.frontends.text.scope import Tensor
from densor.frontends.text.syntax import Definition
from densor.kernels.backends import dispatch
from densor.kernels.backends.cpu.backend import Native
from densor.kernels.backends.cuda.backend import Cuda
from densor.kernels.backends.cuda.trial import cards
from densor.kernels.ir.text import format_comprehension
from densor.kernels.rewrites.fusion import Fused


def platform_of(values: Sequence[Any], backend: str) -> str:
    """Where a call would run: on the device that an argument is committed to, or else on JAX's default device.

    A back end that has only one platform is explained for it, even if there is no such device here.
    """
    if backend in ("cpu", "cuda"):
        return backend
    devices = [device for value in values for device in _committed_devices(value)] or default_devices()
    if devices[0] in cards():
        return "cuda"
    return devices[0].platform if devices[0].platform in ("cpu", "tpu") else "gpu"


def _committed_devices(value: object) -> set[jax.Device]:
    """The devices that an argument ties a call to. JAX moves an uncommitted array to the default device."""
    if isinstance(value, jax.ShapeDtypeStruct):
        is_abstract = isinstance(getattr(value.sharding, "mesh", None), jax.sharding.AbstractMesh)
        return set() if value.sharding is None or is_abstract else value.sharding.device_set
    if isinstance(value, jax.Array) and not jax_compat.is_traced(value) and value.committed:
        return value.devices()
    return set()


def step_name(definition: Definition, plan: Plan, slot: int) -> str:
    """The name of one step of a program, from those of the user's function and of the tensor that it computes."""
    return f"{definition.name}_{plan.tensors[slot].name}"


def _bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def _nbytes(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def _typed(tensor: Tensor) -> str:
    return f"{tensor.name}: {tensor.dtype}{tensor.shape}"


@dataclass
class Report:
    definition: Definition
    plan: Plan
    fused: Fused
    backend: str
    platform: str
    ir: bool = False
    assembly: bool = False

    def __post_init__(self) -> None:
        self.routes: dict[int, dispatch.Route] = {}
        for slot, comp in self.fused.steps.items():
            named = replace(comp.compact()[0], name=step_name(self.definition, self.plan, slot))
            self.routes[slot] = dispatch.choose(named, self.backend, self.platform)
        self.results = {tensor.slot for tensor in self.plan.results}
        self.checks = {slot for check in self.plan.checks for slot in (check.least, check.greatest)}

    def text(self, signature: Signature) -> str:
        parameters = self.plan.tensors[: len(signature.dtypes)]
        lines = [
            f"{self.definition.name}, for the {self.platform} platform",
            f"  parameters  {', '.join(map(_typed, parameters)) or 'none'}",
            f"  sizes       {', '.join(f'{name} = {size}' for name, size in signature.sizes) or 'none'}",
            f"  results     {', '.join(map(_typed, self.plan.results)) or 'none'}",
        ]
        if signature.half is not None:
            lines.append(f"  precision   {signature.half} is computed in float32, and returned as {signature.half}")
        for summary in self.plan.summaries:
            lines += ["", *self._statement(summary)]
        stored = sum(_nbytes(self.plan.tensors[slot]) for slot in self.routes if slot not in self.results)
        stored += sum(_nbytes(self.plan.tensors[slot]) for slot in self.fused.residuals)
        scratch = max((route.scratch_bytes for route in self.routes.values()), default=0)
        total = f"scratch memory: {_bytes(stored)} of stored temporaries, and at most {_bytes(scratch)} for one step"
        return "\n".join([*lines, "", total])

    def _statement(self, summary: Summary) -> Iterator[str]:
        statement, result = summary.statement, summary.result
        yield f"line {statement.target.span.line}: {result.name} {statement.operator.text} ..."
        yield f"  ranges      {describe(summary.ranges) or 'none'}"
        yield f"  shape       {result.dtype}{result.shape}, {_bytes(_nbytes(result))}"
        yield f"  storage     {self._storage(result.slot)}"
        for gather in (check.gather for check in self.plan.checks if check.least in summary.slots):
            yield f"  gather      axis {gather.axis} of {gather.access.text}, checked on concrete inputs"
        for slot in summary.slots:
            if slot in self.routes and slot not in self.checks:
                yield from self._step(slot)

    def _storage(self, slot: int) -> str:
        if slot in self.fused.inlined:
            fused = "fused: its readers recompute it"
            return f"a result, and {fused}" if slot in self.results else fused
        return "a result" if slot in self.results else "stored" if slot in self.routes else "unused"

    def _step(self, slot: int) -> Iterator[str]:
        route = self.routes[slot]
        backend, *schedule = route.describe()
        yield f"  back end    {backend}"
        for n, line in enumerate(schedule):
            yield f"  {'' if n else 'schedule':12}{line}"
        yield f"  scratch     {_bytes(route.scratch_bytes)}"
        names = [tensor.name for tensor in self.plan.tensors]
        names += [f"residual of {name}" for name in names]
        listings = ["\n".join(format_comprehension(self.fused.steps[slot], names[slot], names))] if self.ir else []
        if isinstance(route, Native | Cuda):
            listings += [route.llvm_ir()] if self.ir else []
            listings += [route.assembly()] if self.assembly else []
        for listing in listings:
            yield from ("", *(f"    {line}" for line in listing.splitlines()))
