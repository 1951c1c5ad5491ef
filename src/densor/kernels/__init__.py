"""The kernel compiler, which turns large nested loops and their reductions into fused, differentiable native code.

Its unit of work is the *comprehension*, which computes one array as `out[subscripts] op= term` inside loops of known
lengths. A program is a sequence of comprehensions. To *fuse* is to recompute an array where it is read, instead of
storing it.

Users reach the compiler through a front end, such as `densor.define`. A front end builds an `ir.program.Program`,
passes it to `rewrites.fusion.fuse`, and runs the result with `primitive.run`. Nothing in this package knows a front
end's syntax.

    front end -> Program -> fuse -> JAX primitive -> backends/cpu, backends/cuda or backends/xla
                                      ^      |
                                      +------+
                                jvp, transpose, batch

- `ir/` defines the intermediate representation (IR): expressions, comprehensions and programs. Start reading there.
- `rewrites/` transforms and analyses the IR.
- `rules/` differentiates, transposes and batches a comprehension.
- `primitive.py` makes a comprehension a JAX primitive, and registers those rules with JAX.
- `backends/` computes a comprehension. The back ends know nothing of automatic differentiation.
"""
