"""The report that `Kernel.explain` returns: the ranges, storage, back end and schedule of each statement."""

from collections.abc import Iterator, Sequence

from densor.frontends.report import StepReport, shape_line
from densor.frontends.text.arguments import Signature
from densor.frontends.text.ranges import describe
from densor.frontends.text.statements import LoweredStatement
from densor.kernels.ir.program import Buffer


def _typed(tensor: Buffer) -> str:
    return f"{tensor.name}: {tensor.dtype}{tensor.shape}"


def explain(statements: Sequence[LoweredStatement], steps: StepReport, signature: Signature) -> str:
    """Return the report for one call, whose statements were lowered to the steps that `steps` describes."""
    program = steps.program
    lines = [
        f"{program.name}, for the {steps.platform} platform",
        f"  parameters  {', '.join(map(_typed, program.inputs)) or 'none'}",
        f"  sizes       {', '.join(f'{name} = {size}' for name, size in signature.sizes) or 'none'}",
        f"  results     {', '.join(map(_typed, program.outputs)) or 'none'}",
    ]
    if signature.half is not None:
        lines.append(f"  precision   {signature.half} is computed in float32, and returned as {signature.half}")
    for lowered in statements:
        lines += ["", *_statement(lowered, steps)]
    return "\n".join([*lines, "", steps.total()])


def _statement(lowered: LoweredStatement, steps: StepReport) -> Iterator[str]:
    statement, result = lowered.statement, lowered.result
    yield f"line {statement.target.span.line}: {result.name} {statement.operator.text} ..."
    yield f"  ranges      {describe(lowered.ranges) or 'none'}"
    yield shape_line(result)
    yield f"  storage     {_storage(result.slot, steps)}"
    for check in lowered.checks:
        yield f"  gather      axis {check.gather.axis} of {check.gather.access.text}, checked on concrete inputs"
    # The diagnostics are extra results that the run-time bounds checks need. The report leaves out the steps (the
    # comprehensions) that compute them.
    diagnostics = {buffer.slot for buffer in steps.program.diagnostics}
    for slot in lowered.slots:
        if slot in steps.fused.steps and slot not in diagnostics:
            yield from steps.of_step(slot)


def _storage(slot: int, steps: StepReport) -> str:
    """Say whether the buffer in `slot` is returned, stored, recomputed by its readers, or not needed."""
    if slot in steps.fused.inlined:
        fused = "fused: its readers recompute it"
        return f"a result, and {fused}" if slot in steps.results else fused
    if slot in steps.results:
        return "a result"
    return "stored" if slot in steps.fused.steps else "unused"
