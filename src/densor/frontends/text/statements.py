"""The lowering of one statement to steps of a `Program`.

A *step* computes one array, its *buffer*, by a comprehension: `out[subscripts] op= term` for all values of some indices
(see `kernels/ir/program.py`). A buffer's *slot* is its number in the program. The *target* of a statement is the tensor
that it writes, and its *term* is its right side. A statement is a *scatter* unless the target's subscripts are distinct
bare indices. A reduction with `!`, such as `+=!`, first *resets* the part of the target that it covers to the
reduction's identity. Without `!`, it accumulates into the target's old values.

`Lowering` checks the statement, infers its ranges, and builds one comprehension that mirrors the source. `_Write` then
turns that comprehension into steps. A buffer is written only once, so a tensor is never updated in place: the new
values are computed first, and an elementwise step then merges them with the old buffer into a new buffer.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from densor._common.errors import warn
from densor._common.printing import counted
from densor.frontends.text.bounds import Check, add_checks, check_accesses
from densor.frontends.text.elaborate import Elaboration
from densor.frontends.text.ranges import Inference, Range, SpannedAxis, describe
from densor.frontends.text.scope import Names, Scope
from densor.frontends.text.syntax import Statement
from densor.frontends.text.types import Value, convert, kind, promote
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine, Index, axes_of, volume
from densor.kernels.ir.comprehension import ARG_OPS, RANKED_OPS, Comprehension
from densor.kernels.ir.expr import BOOL, Node
from densor.kernels.ir.program import MAX_RANK, Buffer, Program
from densor.kernels.rewrites.averages import add_softmax_mean
from densor.kernels.rewrites.composite import Folded, decompose
from densor.kernels.rewrites.densify import densify

# This limits the number of terms of a statement, and the ends of its ranges, because offsets and loop counters are
# 64-bit integers.
_MAX_POINTS = 1 << 62
_MAX_ELEMENTS = 1 << 56  # XLA aborts the process on an array whose size in bytes overflows.
# A max or a min of bools is computed in this type. A sum or a product of bools is computed in int32 (see `_term`).
_BYTE = np.dtype("uint8")
# For each reduction, the binary operation that merges its result into the target's old value when there is no `!`.
_COMBINE = expr.COMBINE | {"logsumexp": "logaddexp"}
_POSITION_OPS = (*ARG_OPS, "argsmallest")  # These reductions give values of the reduced index.


class Declared(NamedTuple):
    """The declared type of a result. A dimension is None if it names a size that no parameter gives."""

    dtype: np.dtype
    dims: tuple[int | None, ...]


class LoweredStatement(NamedTuple):
    """A statement, and what its lowering produced.

    `ranges` holds the range of each index, and `result` is the target's new buffer. `slots` are the slots of all the
    buffers that the statement added to the program. `checks` are its run-time bounds checks.
    """

    statement: Statement
    ranges: dict[str, Range]
    result: Buffer
    slots: range
    checks: list[Check]


class Lowering:
    """The lowering of one statement. `declared` is the type of its target, if the definition declares one."""

    def __init__(self, statement: Statement, scope: Scope, program: Program, declared: Declared | None) -> None:
        self.statement, self.scope, self.program, self.declared = statement, scope, program, declared
        self.target, self.name = statement.target, statement.target.text
        self.names = Names(statement, scope)
        self.left = self.names.left  # The index in each subscript of the target, or None if it is not a bare index.
        self.reduced = [name for name in self.names.used if name not in self.left]
        self.is_scatter = None in self.left or len(set(self.left)) < len(self.left)
        # The target's buffer before this statement. It is None if the target is new, or once it is given a new shape.
        self.old = scope.tensors.get(self.name)
        declared_dims = declared.dims if declared else None
        self.dims = self.old.shape if self.old else declared_dims  # The target's dimensions, as far as they are known.
        extents = tuple(extent for extent in self.dims or () if extent is not None)
        self.known_shape = extents if extents == self.dims else None  # This is None unless every dimension is known.

    def run(self) -> LoweredStatement:
        """Add the statement's steps to the program, and make its result the target's value in the scope."""
        inference = Inference(self.statement, self.names)
        self._check_operator(inference)
        self._check_target()
        ranges, shape = self._ranges_and_shape(inference)
        # An index of the IR starts at 0, so an index of the source is an index of the IR plus the start of its range.
        # `values` holds that sum for each index, whereas `elaboration.values` holds the value of each expression.
        indices = {name: self._index(name, interval.extent) for name, interval in ranges.items()}
        values = {name: Affine.of(index) + ranges[name].start for name, index in indices.items()}
        box, first_slot = tuple(indices.values()), len(self.program.buffers)
        # An `Elaboration` translates expressions to the IR. `roots` are the target's subscripts and the right side.
        elaboration = Elaboration(self.names, self.names.roots, values)
        spanned = inference.spanned_axes()
        # While `define` checks the program, the sizes are placeholders, and the checks that need them are skipped.
        if self.scope.has_real_sizes:
            self._check_size(ranges, shape)
            self._warn_of_mismatched_axes(spanned)
        checks = []
        if self.scope.has_real_sizes and volume(box):
            gathers, safe = check_accesses(elaboration, self.target, shape, ranges)
            checks = add_checks(self.program, gathers, self.scope.types)
            # The first translation put a range test round each read that might be out of range. The reads in `safe`
            # need none, because a condition keeps them in range, as in `i > 0 ? x(i - 1) : 0`. So translate again
            # without their tests.
            elaboration = Elaboration(self.names, self.names.roots, values, safe) if safe else elaboration
        subscripts = tuple(elaboration.subscript(arg) for arg in self.target.args)
        logits = [elaboration.values[self.statement.logit]] if self.statement.logit else []
        term = self._term(elaboration.values[self.statement.value], logits)
        if self.statement.op in RANKED_OPS and self.scope.has_real_sizes:
            self._check_count(ranges)
        # A plain `=` is a sum with one term for each element.
        comp = Comprehension(self.statement.op or "sum", shape, subscripts, box, term)
        position = expr.affine(values[self.reduced[0]]) if comp.op in _POSITION_OPS else None
        write = _Write(self.program, self.name, comp, position, self.old, self.statement.resets)
        result = write.scatter() if self.is_scatter else write.block()
        if self.declared:
            result = _converted(self.program, result, self.declared.dtype)
        self.scope.tensors[self.name] = result
        if shape != self.known_shape:
            # The target has a new shape, so record which declared size each of its axes now has. A scatter never
            # changes the shape, so every subscript here is a bare index.
            sizes = (self._size_of(name, ranges[name].extent, spanned) for name in self.left if name)
            self.scope.declared_sizes[self.name] = tuple(sizes)
        return LoweredStatement(self.statement, ranges, result, range(first_slot, result.slot + 1), checks)

    def _index(self, name: str, extent: int) -> Index:
        """Return the IR's index for `name`. If it subscripts axis n of the target, `Program` requires the id n."""
        return Index(self.left.index(name), extent, name) if name in self.left else self.program.new_index(extent, name)

    def _check_operator(self, inference: Inference) -> None:
        """Raise if the operator does not suit the subscripts, the reduced indices or the target.

        Also raise for a name such as `pi` that is meant as a constant, but would be taken for a reduced index.
        """
        statement, operator = self.statement, self.statement.operator
        if statement.op is None and self.is_scatter:
            raise self.target.span.error(
                "with `=`, the subscripts on the left must be distinct indices.",
                "To scatter, use a reduction such as `+=!`. To write a part, narrow the index with `where`.",
            )
        for name in self.reduced:
            if advice := inference.advice_on_constant(name):
                raise self.names.used[name].span.error(f"`{name}` is not defined.", advice)
        if statement.op is None and self.reduced:
            raise self.names.used[self.reduced[0]].span.error(
                f"index `{self.reduced[0]}` is on the right of `=` but not on the left.",
                self.names.misspelling(self.reduced[0])
                + "To reduce over it, write `+=!`, `max=!` or another reduction in place of `=`.",
            )
        if statement.op in ARG_OPS and (len(self.reduced) != 1 or not statement.resets):
            problem = f"this has {len(self.reduced)}" if statement.resets else "this has no `!`"
            raise operator.span.error(
                f"`{statement.op}` needs a `!` and exactly one reduced index; {problem}.",
                f"Write it like `n(i) {statement.op}=! d(i, j)`.",
            )
        if statement.op in (*RANKED_OPS, "softmax"):
            self._check_dense_reduction()
        if not statement.resets and self.old is None:
            raise operator.span.error(
                f"`{operator.text}` folds into `{self.name}`, which has no value yet.",
                f"Write `{operator.text}!` to start from the identity, or fill `{self.name}` first.",
            )

    def _check_dense_reduction(self) -> None:
        """Raise unless the subscripts and the reduced indices suit a softmax or the k smallest terms."""
        statement, operator = self.statement, self.statement.operator
        if statement.op == "softmax":
            if self.is_scatter or not self.reduced:
                raise operator.span.error(
                    "`softmax` needs distinct indices on the left, and an index to reduce.",
                    "Write it like `out(i, e) softmax=! (s(i, j), v(j, e))`.",
                )
        elif (
            self.is_scatter
            or len(self.reduced) != 1
            or not self.left
            or self.left[-1] in self.names.indices_in([statement.value])
        ):
            raise operator.span.error(
                f"`{statement.op}` needs distinct indices on the left, the last of which is the rank and is not used "
                "on the right, and exactly one reduced index.",
                f"Write it like `n(i, r) {statement.op}=! d(i, j) where r in 0:K`.",
            )

    def _check_count(self, ranges: dict[str, Range]) -> None:
        """Raise if the k smallest are asked for among fewer than k terms."""
        rank, index = self.target.args[-1], self.reduced[0]
        if ranges[rank.text].extent > ranges[index].extent:
            raise rank.span.error(
                f"`{rank.text}` asks for {ranges[rank.text].extent} terms, but index `{index}` has only "
                f"{ranges[index].extent} values to choose from.",
                f"Narrow the range of `{rank.text}`.",
            )

    def _check_target(self) -> None:
        """Raise if the target has a wrong rank, or is scattered into without a known shape."""
        dims = self.dims
        if dims is not None and len(dims) != len(self.left):
            raise self.target.span.error(
                f"`{self.name}` has rank {len(dims)}, but is written with {counted(len(self.left), 'subscript')}.",
                "Give it one subscript for each axis.",
            )
        if len(self.left) > MAX_RANK:
            raise self.target.span.error(f"`{self.name}` has over {MAX_RANK} axes.", "Merge some of them.")
        if self.is_scatter and self.known_shape is None:
            raise self.target.span.error(
                f"the shape of `{self.name}` is unknown, and a scatter cannot infer it.",
                f"Declare the result with sizes that parameters give, as in `(size B) -> (float(B) {self.name})`, "
                "or fill the tensor in an earlier statement.",
            )

    def _ranges_and_shape(self, inference: Inference) -> tuple[dict[str, Range], tuple[int, ...]]:
        """Return the range of each index, and the shape that the target has after the statement."""
        known = self.known_shape
        # With `clip`, inference narrows the ranges so that the write stays within the target's known shape.
        if self.is_scatter or not self.statement.resets:
            assert known is not None
            return inference.solve(known, clip=True), known
        # The statement overwrites its target, so first see which shape the reads would give it without clipping.
        ranges = inference.solve(known, clip=False)
        box = [ranges[name] for name in self.left if name]
        shape = tuple(interval.extent for interval in box)
        if self.old is None:
            if self.scope.has_real_sizes:
                self._check_first_definition(ranges, shape)
            return ranges, shape
        outgrows = any(new > old for new, old in zip(shape, self.old.shape, strict=True))
        if outgrows and not self.declared and not any(interval.start for interval in box):
            # The new values do not fit in the old shape, so they replace the whole tensor. An example is
            # `a(i, j) = a(j, i)` for a matrix that is not square.
            self.old = None
            return ranges, shape
        return inference.solve(known, clip=True), self.old.shape

    def _check_first_definition(self, ranges: dict[str, Range], shape: tuple[int, ...]) -> None:
        """Check the statement that first gives the target a value.

        Raise if an index of the target has a nonempty range that does not start at 0. Warn if the target's shape is not
        the declared one.
        """
        for arg in self.target.args:
            if (interval := ranges[arg.text]).start and interval.extent:
                raise arg.span.error(
                    f"index `{arg.text}` of the new tensor `{self.name}` runs over {interval}, but axes start at 0.",
                    f"Shift the index, writing `{Affine.of(Index(0, 1, arg.text)) + interval.start}` on the right, "
                    f"or fill `{self.name}` first and then update a part of it.",
                )
        if self.declared and any(d not in (None, s) for d, s in zip(self.declared.dims, shape, strict=True)):
            message = f"`{self.name}` is declared with shape {self.declared.dims}, but its ranges give it {shape}."
            fix = "The ranges decide. Mend the declaration, or set the ranges with `where`."
            warn(self.target.span.show(message, fix))

    def _warn_of_mismatched_axes(self, spanned: Mapping[str, Sequence[SpannedAxis]]) -> None:
        """Warn of an index that subscripts axes of different sizes. That is legal, but is usually a typo.

        `spanned` gives, for each index, the axes of the reads that it is presumably meant to cover in full.
        """
        for name, axes in spanned.items():
            short, long = (pick(axes, key=lambda axis: axis.extent) for pick in (min, max))
            if short.extent < long.extent:
                message = f"index `{name}` spans both {long} and {short}, so it stops at {short.extent}."
                fix = f"Check the subscripts. If that is meant, say so with `where {name} in 0:{short.size}`."
                warn(short.read.args[short.axis].span.show(message, fix))

    def _size_of(self, name: str, extent: int, spanned: Mapping[str, Sequence[SpannedAxis]]) -> str | None:
        """Return the declared size, such as "N", that gave the index `name` its `extent`, or None if none did."""
        if name in self.names.ranges:
            _, stop = self.names.ranges[name]
            return stop.text if self.scope.sizes.get(stop.text) == extent else None
        return next((axis.size for axis in spanned.get(name, ()) if axis.extent == extent), None)

    def _check_size(self, ranges: dict[str, Range], shape: tuple[int, ...]) -> None:
        """Raise if the target's size, the number of terms or an end of a range is too large for 64-bit arithmetic."""
        if math.prod(filter(None, shape)) > _MAX_ELEMENTS:
            raise self.target.span.error(
                f"`{self.name}` would have shape {shape}, which is too large for any array.",
                "Check the sizes, or narrow the ranges with `where`.",
            )
        points = math.prod(interval.extent or 1 for interval in ranges.values())
        if max([points, *(abs(end) for interval in ranges.values() for end in interval)]) > _MAX_POINTS:
            raise self.target.span.error(
                f"these ranges are too large to count in 64 bits: {describe(ranges)}.",
                "Narrow them with `where`.",
            )

    def _term(self, value: Value, logits: Sequence[Value]) -> Node:
        """Convert the right side to the type in which the statement reduces it.

        `logits` holds the logit of a softmax, and is empty for any other statement.

        Raise if the target's declared type would need a cast from float to integer, or from a number to bool. Also
        raise if the right side is an integer made only of literals, sizes and indices, and the target's type cannot
        hold all its values. Other narrowing, such as from float64 to a declared float32, is silent.
        """
        op, types = self.statement.op, self.scope.types
        if op in _POSITION_OPS:
            return types.numbers([value])[0]
        # This read is never evaluated. It only brings the target's old type into the promotion.
        present: list[Value] = [self.old.read(())] if self.old else []
        dtype = types.storable(types.common([value, *logits, *present], floating=op in ("logsumexp", "softmax")))
        if self.declared:
            wanted = self.declared.dtype
            if (dtype.kind == "f" and wanted.kind != "f") or (wanted == BOOL and kind(value) != "bool"):
                raise self.target.span.error(
                    f"`{self.name}` is declared {wanted}, but this statement gives it {dtype} values.",
                    f"Declare it with a type that holds them, or cast with `{wanted}(...)`.",
                )
            dtype = wanted
        must_fit = self.scope.has_real_sizes and dtype.kind in "iu"
        if must_fit and isinstance(value, Affine) and not expr.fits(value.bounds(), dtype):
            raise self.target.span.error(
                f"`{self.name}` has type {dtype}, which cannot hold {max(value.bounds(), key=abs)}.",
                f"Use a floating or a wider type (64-bit ones need JAX's 64-bit mode), or wrap with `{dtype}(...)`.",
            )
        if logits:
            return expr.apply("weighted", convert(logits[0], dtype), convert(value, dtype))
        return convert(value, expr.I32 if dtype == BOOL and op in ("sum", "prod") else dtype)


def _converted(program: Program, tensor: Buffer, dtype: np.dtype) -> Buffer:
    """Return `tensor` as type `dtype`, and add a step that converts it if necessary."""
    if tensor.dtype == dtype:
        return tensor
    axes = axes_of(tensor.shape)
    return program.add_step(tensor.name, Comprehension.over(axes, convert(tensor.at(axes), dtype)))


@dataclass
class _Write:
    """The steps that put the terms of a statement into its target.

    Attributes:
        program: The program that receives the steps.
        name: The name of the target.
        comp: The statement as it is written, with the target's whole shape.
        position: For an argmin, an argmax or an argsmallest, the value of the reduced index in the source. With `where
            k in 3:7`, it runs from 3 to 6, although the IR's index runs from 0 to 3. For any other reduction it is
            None.
        old: The target's value before the statement, if it has one.
        resets: Whether the new values replace the old ones, instead of being combined with them.
    """

    program: Program
    name: str
    comp: Comprehension
    position: Node | None
    old: Buffer | None
    resets: bool

    def block(self) -> Buffer:
        """Lower a write whose subscripts are distinct indices, and so cover a rectangular block of the target."""
        comp = self.comp
        subscripts = [subscript.affine or Affine() for subscript in comp.subscripts]
        # Each subscript is an index plus the start of its range. `inner` holds those indices, which are the axes of the
        # block, and `part` is the block as an array of its own.
        inner = [subscript.indices[0] for subscript in subscripts]
        reduced = [index for index in comp.indices if index not in inner]
        part = self._dense(inner, reduced)
        if self.old is None or (self.resets and part.shape == comp.shape):
            return part
        # Merge the block into the old buffer. `shifted` converts a position in the target to a position in the block.
        axes = axes_of(comp.shape, [index.name for index in inner])
        shifted = [expr.affine(Affine.of(axis) - s.const) for axis, s in zip(axes, subscripts, strict=True)]
        return self._update(axes, part.read(shifted), expr.in_range(shifted, part.shape))

    def scatter(self) -> Buffer:
        """Lower a write whose subscripts are not distinct indices, such as `h(ix(i))`, `y(i + k)` or `d(i, i)`."""
        comp, axes = self.comp, axes_of(self.comp.shape)

        # A scatter step can only be a sum, prod, max or min. `decompose` builds the other reductions out of those, by
        # calling `fold` for each such step that it needs.
        def fold(op: str, term: Node) -> Folded:
            part = self._add(self._densified(replace(comp, op=op, term=term)))
            return Folded(part.read(comp.subscripts), part.at(axes))

        value = convert(decompose(comp.op, self._numeric_term(), self.position, fold), comp.dtype)
        if self.old is not None:
            return self._update(axes, value, self._reachable(axes) if self.resets else expr.TRUE)
        # If `value` just reads the buffer that `fold` added, that buffer is already the result.
        return self.program.buffers[value.slot] if value.op == "read" else self._add(Comprehension.over(axes, value))

    def _add(self, comp: Comprehension) -> Buffer:
        return self.program.add_step(self.name, comp)

    def _numeric_term(self) -> Node:
        """Return the term, with a bool converted to an integer that can be reduced."""
        term = self.comp.term
        return expr.cast(term, _BYTE) if term.dtype == BOOL else term

    def _dense(self, axes: Sequence[Index], reduced: Sequence[Index]) -> Buffer:
        """Add the steps that compute the statement's values as an array whose axes are `axes`."""
        comp = self.comp
        if not reduced:
            return self._add(Comprehension.over(axes, comp.term))
        if comp.op == "softmax":
            return add_softmax_mean(self.program, self.name, axes, reduced, *comp.term.args)
        if comp.op in RANKED_OPS:
            term = expr.ranked(self._numeric_term(), expr.affine(reduced[0]), axes[-1].extent)
            part = self._add(Comprehension.over(axes[:-1], term, comp.op, reduced))
        else:
            part = self._add(Comprehension.over(axes, self._numeric_term(), comp.op, reduced))
        # A back end counts the positions that it gives from 0, so add the start of the reduced index's range.
        if self.position and self.position.bounds.low and volume(reduced):
            part = self._add(Comprehension.over(axes, part.at(axes) + self.position.bounds.low))
        return _converted(self.program, part, comp.dtype)

    def _densified(self, comp: Comprehension) -> Comprehension:
        """Rewrite the scatter `comp` as an ordinary reduction for each output element, if that is cheap.

        Either way, renumber its indices as `Program` requires: by axis for those of the output, and uniquely otherwise.
        """
        dense = densify(comp, comp.next_id)
        # `spanning` maps each index that runs over a whole axis of the output to the number of that axis.
        spanning = {index: axis for axis, index in enumerate(dense.plain_axes)}
        renumbered = [
            Index(spanning[i], i.extent, i.name) if i in spanning else self.program.new_index(i.extent, i.name)
            for i in dense.indices
        ]
        return dense.substitute(dict(zip(dense.indices, map(expr.affine, renumbered), strict=True)), renumbered)

    def _reachable(self, axes: Sequence[Index]) -> Node:
        """Return the condition that the scatter could write the element at `axes` for some input data.

        A `!` resets exactly those elements. A subscript that is a constant plus multiples of indices (*affine*), such
        as `2*i`, reaches only the values that it takes. Any other subscript is assumed to reach its whole axis.
        """
        comp = self.comp
        affine_axes = [n for n, sub in enumerate(comp.subscripts) if sub.affine is not None]
        subscripts = tuple(comp.subscripts[n] for n in affine_axes)
        indices = tuple(sorted({index for subscript in subscripts for index in subscript.free}))
        # Scatter a 1 to each position that the affine subscripts reach. If `marks` is dense, which means that each
        # subscript is a different index that spans its whole axis, they reach every position.
        marks = Comprehension(
            "max", tuple(comp.shape[n] for n in affine_axes), subscripts, indices, expr.const(1, _BYTE)
        )
        if marks.is_dense:
            return expr.TRUE
        return self._add(self._densified(marks)).at([axes[n] for n in affine_axes]) > 0

    def _update(self, axes: Sequence[Index], value: Node, covered: Node) -> Buffer:
        """Add the step that merges `value` into the old buffer, at the elements where `covered` holds."""
        assert self.old is not None
        dtype = promote(self.old.dtype, value.dtype)
        present, value = convert(self.old.at(axes), dtype), convert(value, dtype)
        if not self.resets:
            op = _COMBINE[self.comp.op]
            value = expr.apply({"max": "or", "min": "and"}[op] if dtype == BOOL else op, present, value)
        return self._add(Comprehension.over(axes, expr.select(covered, value, present)))
