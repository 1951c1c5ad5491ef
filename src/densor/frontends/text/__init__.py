"""The front end for index notation, which users reach through `densor.define`. docs/language.md describes the language.

`kernel.py` holds the public `Kernel`, which parses the source text once. For each new set of argument shapes and types
it then *lowers* the syntax tree, that is, translates it into the kernel compiler's intermediate representation (IR):

1. `parser.py` turns the text into the syntax tree of `syntax.py`.
2. `arguments.py` checks the arguments of a call, and finds their sizes and element types.
3. `definitions.py` lowers a definition (one `def`), by calling `statements.py` on each statement. For one statement:
    - `scope.py` resolves the names;
    - `elaborate.py` translates the expressions, by the rules in `types.py` and `operators.py`;
    - `ranges.py` infers the range of each index;
    - `bounds.py` proves that each subscript is in range, or refuses the statement, or adds a run-time check.
4. `explain.py` writes the report of `Kernel.explain`.

To add a builtin function, do one of the following. Then list it in docs/language.md, and test it.

- For a formula over existing operations, add a line to `_FLOATING` in `operators.py`.
- For a JAX function, add a line to `kernels/ir/jax_functions.py`. A statement that calls it runs on the `xla` back end.
- For a new operation of the IR, with its own machine code, add its name to `_NATIVE` in `operators.py`, its derivative
  to `PARTIALS` in `kernels/rules/tangent.py`, and its code to `codegen/ops.py` and `xla/ops.py` in `kernels/backends/`.
"""
