"""Dense reductions that need less than one exponential for each term. `DENSOR_SHORTCUTS=0` turns these off."""

import os
from dataclasses import replace

import jax
import numpy as np

from densor.kernels.backends.cpu import factored
from densor.kernels.backends.cpu.backend import NativeDense, NativeScatter
from densor.kernels.backends.cpu.culling import TILES, Culling, find_culling
from densor.kernels.backends.cpu.dense import Dense
from densor.kernels.backends.cpu.factoring import Factoring, find_factoring
from densor.kernels.backends.cpu.scheduler import choose_schedule
from densor.kernels.backends.cpu.stage import Stage
from densor.kernels.ir.comprehension import Comprehension

LEAST_TERMS = 1 << 18  # fewer are not worth compiling more code


class NativeFactored(NativeDense):
    def __init__(self, comp: Comprehension, factoring: Factoring) -> None:
        super().__init__(comp)
        self.factoring, self.plan = factoring, choose_schedule(self.nest, self.target, splits=False)

    def scratch(self) -> list[jax.ShapeDtypeStruct]:
        sizes = (factored.marks_bytes(self.nest), self.factoring.shared_bytes)
        return [jax.ShapeDtypeStruct((size,), np.uint8) for size in sizes]

    def describe(self) -> list[str]:
        backend, *exact = super().describe()
        found = self.factoring
        return [
            backend,
            f"shortcut: factorised into a product of {found.rows.lead.index.name} by {found.columns.lead.index.name}, "
            f"with shifts for each {found.tile} of {found.reduced.name}",
            "outputs that cannot be certified take the exact path:",
            *exact,
        ]

    def stages(self, correction: bool) -> list[Stage]:
        buffers = self.num_operands, 1 + correction
        pack, main = (factored.Factored(self.nest, self.factoring, self.target, *buffers) for _ in range(2))
        exact = Dense(self.nest, self.plan, self.target, self.output_slots(correction), main.gate)
        return [pack.pack_stage(), main.main_stage(), exact.main_stage()]


class NativeCulled(NativeDense):
    def __init__(self, comp: Comprehension, culling: Culling) -> None:
        super().__init__(comp)
        self.culling = culling
        plan = choose_schedule(self.nest, self.target, splits=False, vector=culling.vector)
        self.plan = replace(plan, chunk=TILES[self.nest.op], trims=False, sweep=1, panel=())

    def scratch(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct((max(size, 1),), self.comp.dtype) for size in self.culling.sizes]

    def describe(self) -> list[str]:
        backend, *schedule = super().describe()
        reduced = self.nest.reduced[0].name
        return [
            backend,
            f"shortcut: skips each tile of {self.plan.chunk} of {reduced} whose upper bound cannot count",
            *schedule,
        ]

    def stages(self, correction: bool) -> list[Stage]:
        outputs = self.output_slots(correction)
        culling = find_culling(self.nest, outputs.stop)
        assert culling is not None
        stages = [culling.range_stage(self.target)]
        if culling.samples:
            plan = choose_schedule(culling.samples, self.target, splits=False)
            stages.append(
                Dense(culling.samples, plan, self.target, range(outputs.stop + 1, outputs.stop + 2)).main_stage()
            )
        return [*stages, Dense(self.nest, self.plan, self.target, outputs, culling.gate).main_stage()]


def with_shortcut(plain: NativeDense | NativeScatter) -> NativeDense | NativeScatter:
    nest = plain.nest
    sums_exponentials = plain.comp.is_dense and len(nest.reduced) == 1 and (nest.op == "logsumexp" or nest.factors)
    if not sums_exponentials or plain.comp.num_terms < LEAST_TERMS or os.environ.get("DENSOR_SHORTCUTS") == "0":
        return plain
    if factoring := find_factoring(nest, plain.target):
        return NativeFactored(plain.comp, factoring)
    culling = find_culling(nest, plain.num_operands + 1)
    return NativeCulled(plain.comp, culling) if culling else plain
