"""The intermediate representation (IR), which front ends produce and back ends consume. All of its sizes are concrete.

From the smallest part to the largest:

- `affine.py` defines an *index*, which is a loop variable, and integer linear combinations of indices. The *box* of
  some indices is the set of all the combinations of their values.
- `expr.py` defines scalar expressions of indices and array elements. `traversal.py` walks and rewrites them, with the
  graph algorithms of `graph.py`. `jax_functions.py` defines further math functions, which only the `xla` back end can
  compute.
- `comprehension.py` defines a *comprehension*, which computes one array as `out[subscripts] op= term` over a box. The
  *term* is a scalar expression, and `op` is a reduction such as a sum.
- `program.py` defines a sequence of comprehensions, in which each may read the results of earlier ones.
"""
