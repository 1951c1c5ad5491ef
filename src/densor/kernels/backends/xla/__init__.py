"""The `xla` back end, which computes comprehensions with ordinary JAX operations and so runs on any device.

- `library.py` recognises matrix products and convolutions, and hands them to XLA's own routines.
- `tiles.py` computes any other comprehension, one tile of its box at a time.
- `folds.py` accumulates each kind of reduction over the tiles.
- `ops.py` gives each elementwise operation of the IR as a JAX function.

The native back ends also use the last two files, for the work that they leave to JAX.
"""
