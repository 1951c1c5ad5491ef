"""A program that is built directly from the IR, as any front end builds one, is fused and run."""

import jax
import numpy as np
from numpy.testing import assert_allclose
from scipy.special import softmax

from densor.kernels import primitive
from densor.kernels.ir import expr
from densor.kernels.ir.affine import axes_of
from densor.kernels.ir.comprehension import Comprehension
from densor.kernels.ir.expr import F32
from densor.kernels.ir.program import Program
from densor.kernels.rewrites.fusion import fuse


def test_a_hand_built_program_is_fused_and_agrees_with_numpy():
    n, m = 40, 50
    program = Program("attention")
    x, y = program.add_input("x", (n,), F32), program.add_input("y", (m,), F32)
    i, j = axes_of([n, m])
    scores = program.add_step("scores", Comprehension.over([i, j], x.at([i]) * y.at([j])))
    j = program.new_index(m, "j")
    total = program.add_step("total", Comprehension.over([i], scores.at([i, j]), "logsumexp", [j]))
    values = program.add_input("values", (m,), F32)  # An input may be added after a step.
    j = program.new_index(m, "j")
    weight = expr.apply("exp", scores.at([i, j]) - total.at([i]))
    mean = program.add_step("mean", Comprehension.over([i], weight * values.at([j]), "sum", [j]))
    program.outputs.append(mean)

    fused = fuse(program)
    assert fused.inlined == {scores.slot}
    assert list(fused.steps) == [total.slot, mean.slot]
    assert list(fused.residuals) == [total.slot]

    rng = np.random.default_rng(0)
    arrays = [rng.random(size) for size in (n, m, m)]
    result = jax.jit(lambda *arrays: primitive.run(fused, arrays, "auto")[mean.slot])(*arrays)
    assert_allclose(result, softmax(np.outer(arrays[0], arrays[1]), axis=1) @ arrays[2], rtol=1e-5)
