"""Random kernel programs, and a reference interpreter for them that has no code in common with the compiler.

- `syntax.py` holds programs as data, and prints their text.
- `generator.py` and `expressions.py` draw a random program from a seed.
- `interpreter.py` runs a program naively in float64. It uses `ranges.py` for range inference, and `jets.py` for error
  bounds and derivatives.
- `check.py` compares densor with the interpreter, and `features.py` lists what a program exercises.
- `statements.py` and `exponentials.py` hold further programs, with NumPy references, for the tests of the back ends.
"""

from programs.check import check_program
from programs.generator import random_program

__all__ = ["check_program", "random_program"]
