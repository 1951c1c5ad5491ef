"""The `xla` back end, which computes comprehensions with ordinary JAX operations and so runs on any device.

- `library.py` recognises matrix products and convolutions, and hands them to XLA's own routines.
- `tiles.py` computes any other comprehension, one *tile* at a time. A tile is a block of the values of the loop
  variables.
- `pair_tiles.py` extends that with the matrix products inside a comprehension.
- `folds.py` accumulates each kind of reduction over the tiles.
- `ops.py` gives each elementwise operation of the IR as a JAX function.

The `cpu` and `cuda` back ends also use `folds.py` and `ops.py`, for the work that they leave to JAX.
"""
