"""Front ends, which translate a user's kernel into a `kernels.ir.program.Program`.

`text` reads the kernel language, for `define`, and `python` traces a JAX function, for `map_reduce`. `report.py` holds
the part of `explain` that both use.
"""
