"""The routes that compute a comprehension by launching a CUDA kernel.

A comprehension, `out[subscripts] op= term`, is *dense* if each output subscript is a different index that spans its
whole axis, and otherwise a *scatter*. A route is a plan for computing one, with the methods of `dispatch.Route`.
"""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from densor.kernels.backends.codegen.nest import literal_nest, nest_of, with_quick_exp
from densor.kernels.backends.cuda import schedule
from densor.kernels.backends.cuda.accumulators import KernelCodegen, ScatterBuffer, slots_of
from densor.kernels.backends.cuda.grid import GridCodegen
from densor.kernels.backends.cuda.packing import Packing, pack
from densor.kernels.backends.cuda.tensor_cores import OuterSumCodegen, WarpCodegen, WarpSchedule, buffer_slots
from densor.kernels.backends.xla.folds import filled, fold_for, over_axes
from densor.kernels.ir import expr
from densor.kernels.ir.affine import volume
from densor.kernels.ir.comprehension import Comprehension
from densor.llvm.gpu import GpuKernel
from densor.llvm.target import CUDA
from densor.runtime import ptx_launch

# A scatter may write to several copies of its output, so that fewer atomic updates collide. These two limits are
# heuristic, and trade collisions for the work of filling and merging the copies.
_MAX_COPIES = 64
_UPDATES_PER_COPY = 64  # There must be at least this many updates for each element of each copy.


class Cuda:
    """The base class of the CUDA routes.

    `comp` must have at least one term and one output element, and its operands must be numbered 0, 1, ... without gaps.
    `packing` holds its matrix products, if it has any for tensor cores. In the methods, `auxiliary` asks for the second
    output, as in `Route.run`.
    """

    def __init__(self, comp: Comprehension, packing: Packing | None) -> None:
        self.comp, self.packing = comp, packing
        nest = with_quick_exp(literal_nest(packing.comp) if packing else nest_of(comp))
        if not comp.is_dense:
            free = tuple(index for index in nest.indices if index in nest.output.free)
            nest = replace(nest, free=free, reduced=tuple(index for index in nest.indices if index not in free))
        self.nest, self.slots = nest, buffer_slots(nest, packing) if packing else slots_of(nest)
        self.plan = WarpSchedule(nest, packing) if packing else schedule.choose_schedule(nest)

    def _codegen(self, auxiliary: bool = False) -> KernelCodegen:
        if isinstance(self.plan, WarpSchedule):
            return WarpCodegen(self.nest, self.plan, auxiliary)
        return GridCodegen(self.nest, self.plan, auxiliary)

    @property
    def scratch_bytes(self) -> int:
        return self.packing.nbytes if self.packing else 0

    @property
    def can_launch(self) -> bool:
        """Whether the numbers of buffers and of blocks are within CUDA's limits."""
        return len(self.slots) <= ptx_launch.MAX_BUFFERS and self.plan.blocks <= ptx_launch.MAX_BLOCKS

    def kernel(self, auxiliary: bool) -> GpuKernel:
        """Emit the kernel."""
        raise NotImplementedError

    def describe(self) -> list[str]:
        return [f"cuda (PTX for {CUDA.name} and later)", *self.plan.describe()]

    def llvm_ir(self) -> str:
        return self.kernel(False).llvm_ir

    def assembly(self) -> str:
        return ptx_launch.named_ptx(self.kernel(False))

    def _buffers(self, operands: tuple[Array, ...]) -> list[Array]:
        """Return the operands that the kernel reads."""
        arrays = self.packing.extended(operands) if self.packing else operands
        return [arrays[slot] for slot in self.slots]


class CudaDense(Cuda):
    """The route of a dense comprehension, which is one CUDA kernel.

    The kernel may divide each output's reduction into parts for different threads. It then writes a partial result for
    each part, and JAX operations combine those.
    """

    @property
    def _partial_states(self) -> list[jax.ShapeDtypeStruct]:
        """The shapes and types of what the kernel writes if it splits the reduction into parts, or else [].

        Each part then leaves its unfinished accumulators. There is one array for each value in an accumulator's state,
        and its leading axis runs over the parts of the reduction.
        """
        types = self._codegen().state_types if self.plan.parts > 1 else []
        return [jax.ShapeDtypeStruct((self.plan.parts, *self.comp.shape), dtype) for dtype in types]

    @property
    def scratch_bytes(self) -> int:
        return super().scratch_bytes + sum(part.size * part.dtype.itemsize for part in self._partial_states)

    def kernel(self, auxiliary: bool) -> GpuKernel:
        return self._codegen(auxiliary).dense()._replace(name=self.comp.name)

    def run(self, auxiliary: bool, *operands: Array) -> list[Array]:
        outputs = [jax.ShapeDtypeStruct(self.comp.shape, dtype) for dtype in self.comp.result_types(auxiliary)]
        results = ptx_launch.call(self.kernel(auxiliary), self._partial_states or outputs, self._buffers(operands), {})
        fold = fold_for(self.comp, (0,), auxiliary)
        return fold.outputs(fold.merge(tuple(results)))[: len(outputs)] if self.plan.parts > 1 else results


class CudaOuterSum(Cuda):
    """The route of an outer sum (see `rewrites/products.py`) on tensor cores.

    The kernel writes a partial sum for each part of the reduction. JAX operations add those up, and put the axes in the
    output's order.
    """

    plan: WarpSchedule

    def _codegen(self, auxiliary: bool = False) -> OuterSumCodegen:
        return OuterSumCodegen(self.nest, self.plan)

    @property
    def scratch_bytes(self) -> int:
        return super().scratch_bytes + math.prod(self._codegen().shape) * expr.F64.itemsize

    def kernel(self, auxiliary: bool) -> GpuKernel:
        return self._codegen().dense()._replace(name=self.comp.name)

    def run(self, auxiliary: bool, *operands: Array) -> list[Array]:
        codegen = self._codegen()
        feature, result = codegen.features.axis, jax.ShapeDtypeStruct(codegen.shape, expr.F64)
        (parts,) = ptx_launch.call(self.kernel(False), [result], self._buffers(operands), {})
        axes = [None, *self.plan.free, self.plan.row, feature]
        kept = [axes.index(axis) for axis in self.comp.axes]
        return [jnp.einsum(parts[..., : feature.extent], range(len(axes)), kept).astype(self.comp.dtype)]


class CudaScatter(Cuda):
    """The route of a scatter.

    The scheduler is given a nest in which every index that occurs in a subscript of the output counts as free, and the
    others count as reduced. In `h(bins(i)) += x(i, k)`, for example, the sum over k is accumulated in registers for
    each i, just as in a dense nest. Each such result is then folded into the output atomically, because different
    values of i may address the same element.
    """

    def __init__(self, comp: Comprehension, packing: Packing | None) -> None:
        super().__init__(comp, packing)
        wide = expr.wide_type(comp.op, comp.dtype, volume(comp.reduced))
        updates = volume(self.nest.free) * self.plan.parts
        copies = min(updates // (_UPDATES_PER_COPY * comp.size), self.plan.blocks, _MAX_COPIES)
        # Atomics need at least 4 bytes, so a narrower integer is widened.
        self.result = ScatterBuffer(wide if wide.itemsize >= 4 else np.dtype("int32"), max(copies, 1))

    @property
    def scratch_bytes(self) -> int:
        dtype, copies = self.result
        is_output = self.result == (self.comp.dtype, 1)
        return super().scratch_bytes + (0 if is_output else copies * self.comp.size * dtype.itemsize)

    def describe(self) -> list[str]:
        copies = f", into {self.result.copies} copies of the output" if self.result.copies > 1 else ""
        return [*super().describe(), f"scatters with atomics{copies}"]

    def kernel(self, auxiliary: bool) -> GpuKernel:
        return self._codegen().scatter(self.result)._replace(name=self.comp.name)

    def run(self, auxiliary: bool, *operands: Array) -> list[Array]:
        comp, (dtype, copies) = self.comp, self.result
        buffers = [*self._buffers(operands), filled(comp.op, (copies, *comp.shape), comp.dtype).astype(dtype)]
        result = jax.ShapeDtypeStruct(buffers[-1].shape, dtype)
        (parts,) = ptx_launch.call(self.kernel(False), [result], buffers, {len(buffers) - 1: 0})
        return [over_axes(comp.op, parts, (0,)).astype(comp.dtype)]


def cuda(comp: Comprehension) -> CudaDense | CudaOuterSum | CudaScatter:
    packing = pack(comp)
    if packing and packing.features:
        return CudaOuterSum(comp, packing)
    return (CudaDense if comp.is_dense else CudaScatter)(comp, packing)
