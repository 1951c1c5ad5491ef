"""One statement: its refusals, its ranges, and the steps that compute its target."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from densor._common.errors import warn
from densor._common.printing import counted
from densor.frontends.text import writes
from densor.frontends.text.bounds import check_accesses
from densor.frontends.text.checks import add_checks
from densor.frontends.text.elaborate import Elaboration
from densor.frontends.text.plan import Plan, Summary
from densor.frontends.text.ranges import Inference, Range, Spanned, describe
from densor.frontends.text.scope import MAX_INDICES, Names, Scope
from densor.frontends.text.syntax import Statement
from densor.frontends.text.types import Value, convert, kind
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine, Index, volume
from densor.kernels.ir.comprehension import ARG_OPS, Comprehension
from densor.kernels.ir.expr import Node

_MAX_POINTS = 1 << 62  # offsets and counters are 64-bit
_MAX_ELEMENTS = 1 << 56  # XLA aborts the process on an array whose size in bytes overflows


class Declared(NamedTuple):
    """What a result's type says. A size that no parameter gives is None."""

    dtype: np.dtype
    dims: tuple[int | None, ...]

    @property
    def shape(self) -> tuple[int, ...] | None:
        known = tuple(extent for extent in self.dims if extent is not None)
        return known if len(known) == len(self.dims) else None


class _Lowering:
    def __init__(self, statement: Statement, scope: Scope, plan: Plan, declared: Declared | None) -> None:
        self.statement, self.scope, self.plan, self.declared = statement, scope, plan, declared
        self.target, self.name = statement.target, statement.target.text
        self.names = Names(statement, scope)
        self.left = self.names.left
        self.reduced = [name for name in self.names.used if name not in self.left]
        self.is_scatter = None in self.left or len(set(self.left)) < len(self.left)
        self.old = scope.tensors.get(self.name)
        self._known_shape = self.old.shape if self.old else declared.shape if declared else None

    def run(self) -> None:
        inference = Inference(self.statement, self.names)
        self._check_operator(inference)
        self._check_target()
        ranges, shape = self._ranges_and_shape(inference)
        indices = {name: self._index(name, span.extent) for name, span in ranges.items()}
        values = {name: Affine.of(index) + ranges[name].start for name, index in indices.items()}
        box, first = tuple(indices.values()), len(self.plan.tensors)
        done = Elaboration(self.names, self.names.roots, values)
        spanned = inference.spanned_axes()
        if self.scope.sized:
            self._check_size(ranges, shape)
            self._check_spans(spanned)
        if self.scope.sized and volume(box):
            gathers, safe = check_accesses(done, self.target, shape, ranges)
            add_checks(self.plan, gathers, self.scope.types)
            done = Elaboration(self.names, self.names.roots, values, safe) if safe else done
        subscripts = tuple(done.subscript(arg) for arg in self.target.args)
        term = self._term(done.values[self.statement.value])
        comp = Comprehension(self.statement.op or "sum", shape, subscripts, box, term)
        position = expr.affine(values[self.reduced[0]]) if comp.op in ARG_OPS else None
        write = writes.Write(self.plan, self.name, comp, position, self.old, self.statement.resets)
        result = write.scatter() if self.is_scatter else write.block()
        if self.declared:
            result = writes.retyped(self.plan, result, self.declared.dtype)
        self.scope.tensors[self.name] = result
        if shape != self._known_shape:
            self.scope.declared_sizes[self.name] = tuple(self._size_of(name, ranges, spanned) for name in self.left)
        self.plan.summaries.append(Summary(self.statement, ranges, result, range(first, result.slot + 1)))

    def _index(self, name: str, extent: int) -> Index:
        return Index(self.left.index(name), extent, name) if name in self.left else self.plan.index(extent, name)

    def _check_operator(self, inference: Inference) -> None:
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
            found = f"this has {len(self.reduced)}" if statement.resets else "this has no `!`"
            raise operator.span.error(
                f"`{statement.op}` needs a `!` and exactly one reduced index; {found}.",
                f"Write it like `n(i) {statement.op}=! d(i, j)`.",
            )
        if not statement.resets and self.old is None:
            raise operator.span.error(
                f"`{operator.text}` folds into `{self.name}`, which has no value yet.",
                f"Write `{operator.text}!` to start from the identity, or fill `{self.name}` first.",
            )

    def _check_target(self) -> None:
        dims = self.old.shape if self.old else self.declared.dims if self.declared else None
        if dims is not None and len(dims) != len(self.left):
            raise self.target.span.error(
                f"`{self.name}` has rank {len(dims)}, but is written with {counted(len(self.left), 'subscript')}.",
                "Give it one subscript for each axis.",
            )
        if len(self.left) > MAX_INDICES:
            raise self.target.span.error(f"`{self.name}` has over {MAX_INDICES} axes.", "Merge some of them.")
        if self.is_scatter and (dims is None or None in dims):
            raise self.target.span.error(
                f"the shape of `{self.name}` is unknown, and a scatter cannot infer it.",
                f"Declare the result with sizes that parameters give, as in `(size B) -> (float(B) {self.name})`, "
                "or fill the tensor in an earlier statement.",
            )

    def _ranges_and_shape(self, inference: Inference) -> tuple[dict[str, Range], tuple[int, ...]]:
        known = self._known_shape
        if self.is_scatter or not self.statement.resets:
            assert known is not None
            return inference.solve(known, clip=True), known
        ranges = inference.solve(known, clip=False)
        box = [ranges[name] for name in self.left if name]
        shape = tuple(span.extent for span in box)
        if self.old is None:
            if self.scope.sized:
                self._check_first_definition(ranges, shape)
            return ranges, shape
        outgrows = any(new > old for new, old in zip(shape, self.old.shape, strict=True))
        if outgrows and not self.declared and not any(span.start for span in box):
            self.old = None  # a transpose in place, say: the name gets a new value with a new shape
            return ranges, shape
        return inference.solve(known, clip=True), self.old.shape

    def _check_first_definition(self, ranges: dict[str, Range], shape: tuple[int, ...]) -> None:
        for arg in self.target.args:
            if (span := ranges[arg.text]).start and span.extent:
                raise arg.span.error(
                    f"index `{arg.text}` of the new tensor `{self.name}` runs over {span}, but axes start at 0.",
                    f"Shift the index, writing `{Affine.of(Index(0, 1, arg.text)) + span.start}` on the right, "
                    f"or fill `{self.name}` first and then update a part of it.",
                )
        if self.declared and any(d not in (None, s) for d, s in zip(self.declared.dims, shape, strict=True)):
            message = f"`{self.name}` is declared with shape {self.declared.dims}, but its ranges give it {shape}."
            fix = "The ranges decide. Mend the declaration, or set the ranges with `where`."
            warn(self.target.span.show(message, fix))

    def _check_spans(self, spanned: Mapping[str, Sequence[Spanned]]) -> None:
        """Warn of an index on axes of different sizes. That is legal, but usually a slip such as `b(i)` for `b(j)`."""
        for name, axes in spanned.items():
            short, long = (pick(axes, key=lambda axis: axis.extent) for pick in (min, max))
            if short.extent < long.extent:
                message = f"index `{name}` spans both {long} and {short}, so it stops at {short.extent}."
                fix = f"Check the subscripts. If that is meant, say so with `where {name} in 0:{short.size}`."
                warn(short.read.args[short.axis].span.show(message, fix))

    def _size_of(
        self, name: str | None, ranges: Mapping[str, Range], spanned: Mapping[str, Sequence[Spanned]]
    ) -> str | None:
        """The declared size that a new axis inherits from the range of its index, if any."""
        assert name is not None  # A scatter never changes the shape.
        if name in self.names.ranges:
            stop = self.names.ranges[name][1].text
            return stop if self.scope.sizes.get(stop) == ranges[name].extent else None
        return next((axis.size for axis in spanned.get(name, ()) if axis.extent == ranges[name].extent), None)

    def _check_size(self, ranges: dict[str, Range], shape: tuple[int, ...]) -> None:
        if math.prod(filter(None, shape)) > _MAX_ELEMENTS:
            raise self.target.span.error(
                f"`{self.name}` would have shape {shape}, which is too large for any array.",
                "Check the sizes, or narrow the ranges with `where`.",
            )
        points = math.prod(span.extent or 1 for span in ranges.values())
        if max([points, *(abs(end) for span in ranges.values() for end in span)]) > _MAX_POINTS:
            raise self.target.span.error(
                f"these ranges are too large to count in 64 bits: {describe(ranges)}.",
                "Narrow them with `where`.",
            )

    def _check_fit(self, bounds: tuple[int, int], dtype: np.dtype) -> None:
        if not expr.fits(bounds, dtype):
            raise self.target.span.error(
                f"`{self.name}` has type {dtype}, which cannot hold {max(bounds, key=abs)}.",
                f"Use a floating or a wider type (64-bit ones need JAX's 64-bit mode), or wrap with `{dtype}(...)`.",
            )

    def _term(self, value: Value) -> Node:
        op, types = self.statement.op, self.scope.types
        if op in ARG_OPS:
            return types.numbers([value])[0]
        present: list[Value] = [self.old.read(())] if self.old else []
        dtype = types.storable(types.common([value, *present], floating=op == "logsumexp"))
        if self.declared:
            wanted = self.declared.dtype
            if (dtype.kind == "f" and wanted.kind != "f") or (wanted == expr.BOOL and kind(value) != "bool"):
                raise self.target.span.error(
                    f"`{self.name}` is declared {wanted}, but this statement gives it {dtype} values.",
                    f"Declare it with a type that holds them, or cast with `{wanted}(...)`.",
                )
            dtype = wanted
        if self.scope.sized and isinstance(value, Affine) and dtype.kind in "iu":
            self._check_fit(value.bounds(), dtype)
        return convert(value, expr.I32 if dtype == expr.BOOL and op in ("sum", "prod") else dtype)


def lower_statement(statement: Statement, scope: Scope, plan: Plan, declared: Declared | None) -> None:
    """Add the steps of `statement` to `plan`, and its result to `scope`."""
    _Lowering(statement, scope, plan, declared).run()
