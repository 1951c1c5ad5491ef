"""A pass over LLVM IR that keeps the long-lived values of a very large function off its stack frame.

LLVM's register allocator spills to the stack, and an expression with thousands of values alive at once would need a
frame larger than a thread may have. This pass spills such values first, to the function's *workspace*, a block of heap
memory that the function's caller passes in. Each value is stored where it is computed, and is loaded again just before
each *distant* use, which is a use more than a few lines later. That is the "spill everywhere" rewrite of Chaitin's
allocator. Afterwards, so few values are alive at once that they fit in registers.

The rewritten function is meant for LLVM's quick, unoptimised code generator, which moves no instruction and so cannot
make values live longer again. That generator keeps no value in a register across a call or a branch, so a use after
either counts as distant too. The generator would also leave every mutable variable (an `alloca` in the IR) on the
stack, so this pass moves the variables to the workspace as well.
"""

import itertools
import re
from collections.abc import Container, Mapping, Sequence

from densor.llvm.values import Value

# A use within this many lines of the value's definition is not distant, and takes the value from a register. Each line
# defines at most one value, so only about this many values need a register at once, and any processor has that many.
_SHORT_RANGE = 8
# Basic blocks are cut at this many lines, because LLVM takes time quadratic in the loads and stores of one block.
_LONGEST_BLOCK = 256

_NAME = re.compile(r"%[vs]\d+")  # This matches the IR's name for a value, or for a variable's or an array's address.
# This matches a label, or a call of a function that is not an LLVM intrinsic.
_CLOBBERS_REGISTERS = re.compile(r":$|call [^@]*@(?!llvm\.)")


def slot_bytes(value: Value) -> int:
    """Return the bytes that a spilled value takes.

    Each lane gets at least four bytes, because most processors use at least that many for each boolean in a vector.
    """
    return max(value.dtype.itemsize, 4) * value.lanes


def _in_short_blocks(lines: Sequence[str]) -> list[str]:
    """Return the lines with a jump to a new basic block inserted about every `_LONGEST_BLOCK` lines."""
    cut = []
    for number, line in enumerate(lines):
        if number % _LONGEST_BLOCK == 0 and _NAME.match(line):
            cut += [f"br label %cut{number}", f"cut{number}:"]
        cut.append(line)
    return cut


def _distant_uses(lines: Sequence[str], values: Container[str]) -> dict[int, list[str]]:
    """Return, by line number, the values that are used too long after their definition to stay in registers."""
    defined: dict[str, int] = {}
    distant: dict[int, list[str]] = {}
    last_clobber = 0
    for number, line in enumerate(lines):
        for name in dict.fromkeys(_NAME.findall(line)):
            # The first line that mentions a value is the one that defines it.
            if name in values and defined.setdefault(name, number) < max(number - _SHORT_RANGE, last_clobber):
                distant.setdefault(number, []).append(name)
        if _CLOBBERS_REGISTERS.search(line):
            last_clobber = number
    return distant


def _renamed(line: str, names: Mapping[str, str]) -> str:
    return _NAME.sub(lambda match: names.get(match[0], match[0]), line)


def spill(
    lines: Sequence[str], values: Mapping[str, Value], variables: Mapping[str, Value], start: int
) -> tuple[list[str], int]:
    """Rewrite the instructions of a function, and return them with the size that its workspace must then have.

    Args:
        lines: The instructions and labels, with no phi among them.
        values: The results of those instructions, by name.
        variables: The initial value of each variable, by the name of its address.
        start: The offset of the first unused byte of `%workspace`. It must be aligned for any vector.
    """
    lines = _in_short_blocks(lines)
    distant = _distant_uses(lines, values)
    sizes = {name: slot_bytes(values[name]) for names in distant.values() for name in names}
    sizes |= {name: slot_bytes(first) for name, first in variables.items()}
    widest_first = sorted(sizes, key=lambda name: -sizes[name])  # This order keeps every value aligned.
    *offsets, end = itertools.accumulate((sizes[name] for name in widest_first), initial=start)
    slots = dict(zip(widest_first, offsets, strict=True))
    rewritten: list[str] = []

    def address(name: str) -> str:
        pointer = f"%slot{len(rewritten)}"
        rewritten.append(f"{pointer} = getelementptr i8, ptr %workspace, i64 {slots[name]}")
        return pointer

    for number, line in enumerate(lines):
        names = {name: address(name) for name in _NAME.findall(line) if name in variables}
        for name in distant.get(number, ()):
            source, names[name] = address(name), f"{name}.at{number}"
            rewritten.append(f"{names[name]} = load {values[name].type}, ptr {source}, align 1")
        rewritten.append(_renamed(line, names))
        if (result := line.partition(" = ")[0]) in slots:
            destination = address(result)
            rewritten.append(f"store {values[result]}, ptr {destination}, align 1")
    return rewritten, end
