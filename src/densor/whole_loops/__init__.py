"""Making XLA compile a loop over small arrays as one function of machine code, on the CPU.

By default XLA's runtime dispatches each operation of a loop separately, which for small arrays costs more than the
arithmetic. XLA has an internal attribute, called the *hint* here, that makes it compile a whole call as one native
function instead. The part of XLA that does so is called the *emitter* here. If a version of XLA lacks or refuses the
hint, or if `DENSOR_WHOLE_LOOPS=0` turns the hint off, loops are slower and nothing else changes.

`hint.py` gives the hint, `limits.py` says which jaxprs the emitter can compile, and `scatters.py` rewrites scatters
into a form that it can compile.
"""

from densor.whole_loops.hint import as_one_function, compile_in_parts, compile_whole, one_function

__all__ = ["as_one_function", "compile_in_parts", "compile_whole", "one_function"]
