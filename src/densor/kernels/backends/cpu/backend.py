"""A comprehension as a call of native code."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from densor.kernels.backends.codegen.nest import nest_of
from densor.kernels.backends.cpu.dense import Dense
from densor.kernels.backends.cpu.scatter import Scatter
from densor.kernels.backends.cpu.schedule import Schedule
from densor.kernels.backends.cpu.scheduler import choose_schedule
from densor.kernels.backends.cpu.stage import Stage
from densor.kernels.backends.xla.folds import filled
from densor.kernels.backends.xla.ops import OPS
from densor.kernels.ir import expr
from densor.kernels.ir.comprehension import Comprehension
from densor.llvm import machine, target
from densor.runtime import cpu_jit


class Native:
    """`comp` must have terms and an output, and its slots must be numbered 0, 1, ..."""

    plan: Any

    def __init__(self, comp: Comprehension) -> None:
        self.comp, self.target, self.nest = comp, target.host(), nest_of(comp)
        self.num_operands = len({read.slot for read in comp.reads})

    def stages(self, correction: bool) -> list[Stage]:
        raise NotImplementedError

    def describe(self) -> list[str]:
        return [f"cpu ({self.target.name})", *self.plan.describe()]

    def llvm_ir(self, correction: bool = False) -> str:
        return cpu_jit.module_text(self.stages(correction), self.target)

    def assembly(self) -> str:
        return machine.assembly(self.llvm_ir(), self.target)

    def _call(self, correction: bool, results: list[jax.ShapeDtypeStruct], *buffers: Array, **options: Any) -> list:
        name = cpu_jit.register(self.llvm_ir(correction), self.target, self.comp.name)
        return list(jax.ffi.ffi_call(name, results, **options)(*buffers))


class NativeDense(Native):
    @functools.cached_property
    def plan(self) -> Schedule:
        return choose_schedule(self.nest, self.target)

    def output_slots(self, correction: bool) -> range:
        return range(self.num_operands, self.num_operands + 1 + correction)

    def _code(self, correction: bool) -> Dense:
        return Dense(self.nest, self.plan, self.target, self.output_slots(correction))

    def scratch(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct((self._code(False).scratch_bytes,), jnp.uint8)] if self.plan.splits > 1 else []

    @property
    def scratch_bytes(self) -> int:
        return sum(buffer.size * buffer.dtype.itemsize for buffer in self.scratch())

    def stages(self, correction: bool) -> list[Stage]:
        merging = [self._code(correction).merge_stage()] if self.plan.splits > 1 else []
        return [self._code(correction).main_stage(), *merging]

    def run(self, correction: bool, *operands: Array) -> list[Array]:
        outputs = [jax.ShapeDtypeStruct(self.comp.shape, self.comp.dtype)] * (1 + correction)
        return self._call(correction, outputs + self.scratch(), *operands)[: len(outputs)]


class NativeScatter(Native):
    def __init__(self, comp: Comprehension) -> None:
        super().__init__(comp)
        self.plan = Scatter(self.nest, self.target)

    @property
    def scratch_bytes(self) -> int:
        in_place = self.plan.copies == 1 and self.plan.wide == self.comp.dtype
        return 0 if in_place else self.plan.copies * self.comp.size * self.plan.wide.itemsize

    def stages(self, correction: bool) -> list[Stage]:
        return [self.plan.stage(self.num_operands)]

    def run(self, correction: bool, *operands: Array) -> list[Array]:
        comp = self.comp
        start = filled(comp.op, (self.plan.copies, *comp.shape), self.plan.wide)
        result = jax.ShapeDtypeStruct(start.shape, start.dtype)
        (copies,) = self._call(False, [result], *operands, start, input_output_aliases={len(operands): 0})
        return [functools.reduce(OPS[expr.COMBINE[comp.op]], copies).astype(comp.dtype)]


def native(comp: Comprehension) -> NativeDense | NativeScatter:
    return NativeDense(comp) if comp.is_dense else NativeScatter(comp)
