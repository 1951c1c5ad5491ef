"""The front end for index notation, which users reach through `densor.define`. docs/language.md describes the language.

`kernel.py` holds the public `Kernel`. It parses the text once, and *lowers* it, which means translates it into the
kernel compiler's intermediate representation (IR), once for each set of argument shapes and types:

1. `parser.py` turns the text into the syntax tree of `syntax.py`.
2. `arguments.py` checks the arguments of a call, and finds their sizes and element types.
3. `definitions.py` lowers a definition, by calling `statements.py` on each statement. For one statement:
    - `scope.py` resolves the names;
    - `elaborate.py` translates the expressions, by the rules in `types.py` and `operators.py`;
    - `ranges.py` infers the range of each index;
    - `bounds.py` proves each access in range, refuses it, or adds a check at run time.
4. `explain.py` describes the outcome to the user.

To add a builtin function, do one of the following. Then list it in docs/language.md, and test it.

- For a formula over existing operations, add a line to `_FLOATING` in `operators.py`.
- For a JAX function, whose statement will run on the `xla` back end, add a line to `kernels/ir/jax_functions.py`.
- For a native vector function, add its name to `_NATIVE` in `operators.py`, its derivative to `PARTIALS` in
  `kernels/rules/tangent.py`, and its code to the tables of operations in `kernels/backends/`: `codegen` and `xla`.
"""
