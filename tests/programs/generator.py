"""Seeded random programs. Each statement is run as it is drawn, and drawn again if its result is unspecified."""

import contextlib
import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from programs import interpreter, ranges
from programs.expressions import SMOOTH, Expressions
from programs.interpreter import kind_of, numbers
from programs.jets import Unspecified
from programs.syntax import Affine, Expr, Program, Read, Size, Statement, apply, index, indices_of, walk

# These sizes lie on both sides of every vector and tile width.
SIZES = (0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257)
LONG_SIZES = (2**18 + 3, 4099, 70_001, 2**18, 20_000, 2**17 - 1, 300_007)
REDUCTIONS = ("+", "*", "min", "max", "logsumexp", "argmin", "argmax")
_FOLDS = {"f": REDUCTIONS[:5], "i": REDUCTIONS[:4], "b": ("min", "max")}
_VOLUME, _LONG_VOLUME = 40_000, 310_000
_ATTEMPTS = 40


@dataclass
class _Frame:
    """The outline of a statement, which is everything except its term."""

    target: str
    op: str
    kind: str  # The kind of the term.
    resets: bool = True
    box: dict[str, range] = field(default_factory=dict)
    left: list[str] = field(default_factory=list)
    source: Read | None = None  # An earlier result, which the term must read.
    scatter_shape: tuple[int, ...] | None = None

    @property
    def volume(self) -> int:
        return math.prod(max(len(span), 1) for span in self.box.values())

    def add(self, span: range, left: bool) -> str:
        name = "ijklpqrs"[len(self.box)]
        self.box[name] = span
        if left:
            self.left.append(name)
        return name


def _rotated(items: Sequence, start: int) -> Iterator:
    return itertools.islice(itertools.cycle(items), start % len(items), None)


class _Generator:
    """Draws one program. Successive seeds cycle through the outlines, so that few seeds cover many features."""

    def __init__(self, seed: int) -> None:
        self.seed, self.rng = seed, random.Random(seed)
        self.program = Program(np.dtype(self.rng.choice(["float32", "float64"])))
        self.state = interpreter.initial(self.program, {})
        self.sizes = _rotated(random.Random(seed // 24).sample(SIZES, len(SIZES)), 5 * seed)
        self.builtins = _rotated(SMOOTH, 14 * seed)
        self.out_of_range = seed % 8 == 2
        self.volume = self.input_limit = _VOLUME
        self.unread: list[str] = []
        self.inputs_drawn = 0

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def build(self) -> Program:
        seed, rng = self.seed, self.rng
        if seed % 3 == 1:
            self.fused(REDUCTIONS[seed // 3 % len(REDUCTIONS)])
        elif seed % 9 == 5:
            self.long(LONG_SIZES[seed // 9 % len(LONG_SIZES)])
        else:
            self.define(REDUCTIONS[seed % len(REDUCTIONS)])
            for step in rng.sample([self.define, self.define, self.update, self.update, self.scatter], 2):
                step()
        folds = _FOLDS["f"]
        if seed % 3 == 0:
            self.update(folds[seed // 3 % len(folds)])
        elif self.out_of_range:
            self.scatter()
        elif seed % 9 == 8:
            self.define(rng.choice(("", *_FOLDS["b"])), "b")
        return self.finished()

    def finished(self) -> Program:
        program, rng = self.program, self.rng
        targets = list(dict.fromkeys(statement.target.tensor for statement in program.statements))
        program.results = [
            name
            for name in rng.sample(targets, len(targets))
            if name in self.unread or name in program.declared or (self.seed % 3 != 1 and self.chance(0.25))
        ]
        if not any(array.dtype.kind == "f" and array.ndim for array in program.inputs.values()):
            program.inputs["unused"] = np.ones(1, program.dtype)  # This input decides what `float` stands for.
        extents = {n for name in (*program.inputs, *program.declared) for n in self.state.shapes.get(name, ())}
        program.named = frozenset(n for n in sorted(extents) if self.chance(0.8))
        return program

    def readable(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """Return the kind and shape of the tensors that hold no infinity, nor an integer that stands for one."""
        return {
            name: (kind_of(tensor), numbers(tensor).shape)
            for name, tensor in self.state.tensors.items()
            if not np.any(abs(numbers(tensor) * 1.0) > interpreter.LARGEST)
        }

    def new_frame(self, op: str | None, kind: str | None = None) -> _Frame:
        op = self.rng.choice(("", "", "", "+", "+", *REDUCTIONS)) if op is None else op
        kinds = [k for k in "ffffffiib" if not op or op in _FOLDS[k] or (op.startswith("arg") and k != "b")]
        return _Frame(f"t{len(self.program.statements)}", op, kind or self.rng.choice(kinds))

    def grow(self, frame: _Frame, left: bool, extent: int | None = None) -> str:
        if extent is None:
            room = self.volume // frame.volume
            extent = next(self.sizes) if room >= 64 else self.rng.choice(SIZES[1:9])
            extent = extent if extent <= room else self.rng.randint(1, max(min(room, 5), 1))
        first = 0 if left else self.rng.choice((0, 0, 0, 0, -1, -3, 2))
        return frame.add(range(first, first + extent), left)

    def reduced_count(self, frame: _Frame) -> int:
        return self.rng.choice((0, 1, 1, 1, 1, 2, 2, 3)) if frame.op in _FOLDS["f"] else int(bool(frame.op))

    def take_source(self, frame: _Frame, reduced: int, max_left: int = 3) -> int:
        """Let `frame` span a result that nothing has read yet, and return how many more indices to reduce."""
        readable = self.readable()
        if not (names := [name for name in self.unread if name in readable]):
            return reduced
        shape = readable[names[-1]][1]
        count = min(len(shape), max(min(reduced, self.rng.randint(1, 3)), len(shape) - max_left))
        folded = self.rng.sample(range(len(shape)), count)
        subscripts = []
        for axis, extent in enumerate(shape):
            stride, skip = self.rng.choice([(1, 0)] * 6 + [(-1, 0), (2, 0), (1, 1), (3, 1)])
            skip = min(skip, extent)
            name = frame.add(range(len(range(skip, extent, abs(stride)))), axis not in folded)
            subscripts.append(Affine(((name, stride),), skip if stride > 0 else extent - 1))
        frame.source = Read(names[-1], tuple(subscripts))
        return max(reduced - count, 0)

    def define(self, op: str | None = None, kind: str | None = None) -> None:
        op = self.new_frame(op).op

        def draw() -> _Frame:
            frame = self.new_frame(op, kind)
            reduced = self.take_source(frame, self.reduced_count(frame))
            left = self.rng.choice((0, 0, 1) if frame.left else (0, 1, 1, 1, 2, 2, 3))
            for is_left in self.rng.sample([True] * left + [False] * reduced, left + reduced):
                self.grow(frame, is_left)
            return frame

        self.add(draw)

    def update(self, op: str | None = None) -> None:
        """Write to all or part of an earlier result: a fold with `op`, or else any kind of write."""
        kinds = {s.target.tensor: kind_of(self.state.tensors[s.target.tensor]) for s in self.program.statements}
        if not (targets := [name for name, kind in kinds.items() if op is None or op in _FOLDS[kind]]):
            self.add(lambda: self.spanning(self.new_frame("", "f"), [None], []))
            targets = [self.program.statements[-1].target.tensor]
        target = self.rng.choice(targets)
        kind, shape = kind_of(self.state.tensors[target]), self.state.shapes[target]

        def draw() -> _Frame:
            frame = _Frame(target, op or self.rng.choice(("", "", *_FOLDS[kind])), kind)
            frame.resets = not frame.op or (op is None and self.chance(0.4))
            if not frame.resets and frame.op in ("+", "*", "logsumexp") and target not in self.readable():
                frame.op = self.rng.choice(("min", "max"))
            for extent in shape:
                start, stop = sorted(self.rng.choices(range(extent + 1), k=2))
                frame.add(self.rng.choice([range(extent), range(extent), range(stop), range(start, stop)]), True)
            return self.spanning(frame, [], [None] * self.reduced_count(frame))

        self.add(draw)

    def scatter(self) -> None:
        readable, written = self.readable(), [s.target.tensor for s in self.program.statements]
        targets = [name for name in written if name in readable and readable[name][1] and all(readable[name][1])]

        def draw() -> _Frame:
            frame = self.new_frame(self.rng.choice(("+", "+", *_FOLDS["f"])))
            if targets and self.chance(0.4):
                frame.target, frame.resets = self.rng.choice(targets), False
                frame.kind, frame.scatter_shape = readable[frame.target]
                frame.op = self.rng.choice(_FOLDS[frame.kind])
            else:
                self.take_source(frame, 0)
                frame.scatter_shape = tuple(self.rng.choices(SIZES[1:15], k=self.rng.choice((1, 1, 2))))
            frame.left = []
            return self.spanning(frame, [], [None] * self.rng.randint(not frame.box, 2 - bool(frame.box)))

        self.add(draw)

    def spanning(self, frame: _Frame, left: Sequence[int | None], reduced: Sequence[int | None]) -> _Frame:
        for extent in left:
            self.grow(frame, True, extent)
        for extent in reduced:
            self.grow(frame, False, extent)
        return frame

    def consume(self, max_left: int) -> None:
        def draw() -> _Frame:
            frame = self.new_frame(self.rng.choice(("+", "logsumexp", *REDUCTIONS)), "f")
            return self.spanning(frame, [], [None] * self.take_source(frame, 1, max_left))

        self.add(draw)

    def fused(self, op: str) -> None:
        """Add a temporary that is far larger than the inputs and results, perhaps a second from it, and a reader."""
        shape = [self.rng.choice(SIZES[-6:]), self.rng.choice(SIZES[-6:-3])]
        inner = [self.rng.choice((2, 3, 3, 4, 5))]
        if op in _FOLDS["f"] and self.chance(0.2):
            inner = [2, self.rng.choice((1, 3))]
        if self.chance(0.1):
            shape, inner = [513, 257], [2]  # This is just over one tile.
        self.rng.shuffle(shape)
        self.volume, self.input_limit = 2 * math.prod(shape), 2 * max(shape)
        self.add(lambda: self.spanning(self.new_frame(op, "f"), shape, inner))
        if self.chance(0.3):
            self.rng.choice([self.update, lambda: self.add(self.pointwise)])()
        self.consume(max_left=1)

    def pointwise(self) -> _Frame:
        frame = self.new_frame("", "f")
        self.take_source(frame, 0)
        return frame

    def long(self, extent: int) -> None:
        """Add statements with one axis that is long enough for threads, split reductions and several tiles."""
        self.volume = self.input_limit = _LONG_VOLUME
        short = [self.rng.choice([n for n in SIZES[1:15] if n * extent <= _LONG_VOLUME])]
        op = self.rng.choice(("+", "logsumexp", *REDUCTIONS))
        if self.chance(0.4):
            self.add(lambda: self.spanning(self.new_frame(op, "f"), short, [extent]))
        else:
            self.add(lambda: self.spanning(self.new_frame(op, "f"), [extent], short))
            self.scatter() if self.chance(0.3) else self.consume(max_left=0)

    def add(self, draw: Callable[[], _Frame]) -> None:
        """Add a statement. After many failed attempts use a plainer term, and give up if that fails too."""
        for attempt in range(2 * _ATTEMPTS):
            if attempt % 5 == 0:
                frame = draw()
            depth = 0 if attempt > _ATTEMPTS else self.rng.choice((1, 1, 2, 2, 3)[: 3 if frame.volume > _VOLUME else 5])
            with contextlib.suppress(Unspecified):
                self.try_statement(frame, depth)
                return

    def try_statement(self, frame: _Frame, depth: int) -> None:
        program, readable = self.program, self.readable()
        make = Expressions(
            self.rng,
            self.builtins,
            frame.box,
            program.dtype,
            readable,
            self.inputs_drawn,
            self.input_limit,
            self.out_of_range,
        )
        target = Read(frame.target, self.left_subscripts(frame, make))
        statement = Statement(target, frame.op, frame.resets, self.term(frame, make, depth, target), frame.box)
        unbound = [name for name in frame.left if name not in indices_of(statement.term)]
        if unbound and frame.box[unbound[0]].start == 0 and self.chance(0.7):
            statement = replace(statement, exists=(make.witness(unbound[0]),))
        nodes = list(walk(target, statement.term, *statement.exists))
        reads = {node.tensor for node in nodes if isinstance(node, Read) and node is not target}
        inputs = {name: array for name, array in make.inputs.items() if name in reads}
        values = {name: interpreter.as_value(array, program.dtype) for name, array in inputs.items()}
        state = replace(self.state, tensors=self.state.tensors | values)
        declares = frame.scatter_shape is not None and frame.resets
        if declares:
            state.declared = state.declared | {frame.target: frame.scatter_shape}
        statement = self.with_few_ranges(statement, state.shapes)
        self.state = state.after(statement)
        program.inputs |= inputs
        self.inputs_drawn += len(make.inputs)
        program.statements.append(statement)
        if declares:
            program.declared[frame.target] = (frame.kind, frame.scatter_shape)
        self.unread = [name for name in self.unread if name not in {*reads, frame.target}] + [frame.target]

    def left_subscripts(self, frame: _Frame, make: Expressions) -> tuple[Expr, ...]:
        if frame.scatter_shape is None:
            is_new = frame.target not in self.state.tensors
            return tuple(map(index, self.rng.sample(frame.left, len(frame.left)) if is_new else frame.left))
        subscripts = tuple(
            make.gathered(make.some_indices(), extent) if self.chance(0.5) else make.fitting(extent)
            for extent in frame.scatter_shape
        )
        if not Statement(Read("", subscripts), "", True, 0, {}).is_scatter:
            raise Unspecified("plain subscripts, where a scatter was wanted")
        return subscripts

    def term(self, frame: _Frame, make: Expressions, depth: int, target: Read) -> Expr:
        op, kind = frame.op, frame.kind
        exact = op.startswith("arg") or (op in ("min", "max") and self.chance(0.5))
        term = make.of_kind(kind, depth - (frame.source is not None), exact)
        if frame.source is not None:
            source = make.converted(frame.source, make.readable[frame.source.tensor][0], kind)
            term = make.joined(kind, term, source)
        elif frame.target in make.readable and frame.scatter_shape is None and self.chance(0.4):
            shape = make.readable[frame.target][1]
            subscripts = tuple(map(make.fitting, shape)) if all(shape) else target.subscripts
            term = make.joined(kind, term, Read(frame.target, subscripts))
        term = make.using(kind, term, [name for name in frame.box if name not in frame.left or self.chance(0.85)])
        if kind == "f" and not exact and self.chance(0.4):
            term = make.smooth(term, 0)
        count = math.prod(len(span) for name, span in frame.box.items() if name not in frame.left)
        if op == "*" and count > 6:  # Keep the factors near 1, so that no order of multiplying overflows
            near_one = apply("+", 1, apply("/", apply("sin", term), Size(count)))
            term = near_one if kind == "f" else apply("?", make.converted(term, kind, "b"), 1, -1)
        elif op == "+" and kind == "f" and count > 100:
            term = apply("/", term, math.isqrt(count))
        elif op in ("min", "max", "logsumexp") and kind == "f" and self.chance(0.25):
            term = apply("?", make.boolean(0), term, math.inf if op == "min" else -math.inf)
        return term

    def with_few_ranges(self, statement: Statement, shapes: ranges.Shapes) -> Statement:
        """Return `statement` without most of the ranges that inference would find anyway."""
        box, needed = statement.ranges, ranges.needs_range(statement)
        for name in self.rng.sample(list(box), len(box)):
            shorter = replace(statement, ranges={n: span for n, span in statement.ranges.items() if n != name})
            with contextlib.suppress(Unspecified):
                if name not in needed and ranges.ends(ranges.infer(shorter, shapes)) == ranges.ends(box):
                    statement = shorter if self.chance(0.9) else statement
        return statement


def random_program(seed: int) -> Program:
    """Return a program and its inputs, which depend only on the seed."""
    return _Generator(seed).build()
