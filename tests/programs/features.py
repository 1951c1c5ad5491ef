"""The features of the language that a program exercises. They are read from the program, not from its generator."""

import math
from collections.abc import Iterator

from programs import interpreter
from programs.interpreter import State, kind_of, numbers
from programs.syntax import Affine, Apply, Box, Expr, Let, Padded, Program, Read, Statement, indices_of, walk


def _of_read(read: Read) -> Iterator[str]:
    if not read.subscripts:
        yield "scalar"
    affines = [subscript for subscript in read.subscripts if isinstance(subscript, Affine)]
    names = [name for affine in affines for name, _ in affine.terms]
    yield from (f"stride {c}" for affine in affines for _, c in affine.terms)
    flags = {
        "offset": any(affine.terms and affine.const for affine in affines),
        "sum of indices": any(affine.terms[1:] for affine in affines),
        "repeated index": len(set(names)) < len(names),
        "transposed": names != sorted(names),
        "gather": any(isinstance(subscript, Read) for subscript in read.subscripts),
        "computed subscript": any(isinstance(subscript, Apply) for subscript in read.subscripts),
    }
    yield from filter(flags.get, flags)


def _of_node(node: Expr) -> Iterator[str]:
    match node:
        case Read():
            yield from _of_read(node)
        case Padded():
            yield "padding"
        case Let():
            yield "let"
        case Apply(op, args):
            yield op
            if any(isinstance(arg, Affine) for arg in args):
                yield "index as number"
                yield f"integer {op}"


def _of_statement(statement: Statement, box: Box, before: State) -> Iterator[str]:
    yield f"{statement.op}={'!' if statement.op and statement.resets else ''}"
    yield f"{len(statement.reduced)} reduced"
    yield from (f"extent {len(span)}" for span in box.values())
    yield from (feature for node in walk(statement.term) for feature in _of_node(node))
    name, left = statement.target.tensor, tuple(len(box[n]) for n in indices_of(statement.target))
    flags = {
        "scatter": statement.is_scatter,
        "partial update": not statement.is_scatter and before.shapes.get(name, left) != left,
        "explicit range": statement.ranges,
        "inferred range": len(statement.ranges) < len(box),
        "negative start": any(span.start < 0 for span in box.values()),
        "exists": statement.exists,
        "long axis": any(len(span) > 2000 for span in box.values()),
        "several tiles": math.prod(map(len, box.values())) > 2**18,
    }
    yield from filter(flags.get, flags)


def features(program: Program) -> set[str]:
    state, found = interpreter.initial(program, program.inputs), {program.dtype.name}
    for statement in program.statements:
        before, state = state, state.after(statement)
        found.update(_of_statement(statement, state.boxes[-1], before))
    sizes = {name: numbers(tensor).size for name, tensor in state.tensors.items()}
    visible = sum(sizes[name] for name in (*program.inputs, *program.results))
    for statement in program.statements:
        name = statement.target.tensor
        found.add(f"result of kind {kind_of(state.tensors[name])}")
        if name not in program.results:
            found.add(f"large {statement.op} temporary" if sizes[name] > 4 * visible else "small temporary")
    found.update(f"input of kind {array.dtype.kind}" for array in program.inputs.values())
    return found | {f"{access} out of range" for access in state.out_of_range}
