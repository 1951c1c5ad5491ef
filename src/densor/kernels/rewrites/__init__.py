"""Transformations and analyses of the IR that do not depend on a front end or on a back end.

- `fusion.py` decides which of a program's arrays are stored, and which are recomputed by their readers.
- `residuals.py` corrects the rounding error of a logsumexp, so that a softmax is normalised at any scale.
- `averages.py` gives attention, and any other average under softmax weights, a cheaper derivative.
- `composite.py` expresses logsumexp, argmin and argmax through simpler reductions.
- `densify.py` turns a scatter into a dense reduction, which computes each output element on its own.
- `distributive.py` moves factors out of sums.
- `products.py` finds the matrix products inside a comprehension.
- `distances.py` rewrites squared distances as matrix products too.
- `intervals.py` bounds an expression by interval arithmetic.
- `tile_bounds.py` uses that to bound all the terms of a tile, so that a back end can skip the tile.
"""
