"""Entropic optimal transport between point clouds and between grids, in memory linear in their sizes.

For contributors: the terms are those of Peyré and Cuturi, "Computational Optimal Transport" (2019). There is one file
for each algorithm: `solver.py` for `sinkhorn`, `divergences.py` and `barycenters.py`. A call of `sinkhorn` passes
through the other files in this order.

1. `measures.py` holds the user's `Cloud` and `Grid`, and `dual.py` turns two of them into a `Problem`.
2. `iteration.py` repeats the algorithm's pure step until it converges. The step touches pairs of points only through
   the Gibbs kernel in `geometry.py`. It sees only constants, so no iteration is ever differentiated.
3. `derivatives.py` attaches implicit derivatives to the solution.
4. `result.py` and `plan.py` present the solution in the user's order and coordinates.
5. `diagnostics.py` warns if the result cannot be trusted.
"""

import sys

from densor.transport import dual, geometry
from densor.transport.barycenters import Barycenter, barycenter
from densor.transport.divergences import divergence
from densor.transport.measures import Cloud, Grid
from densor.transport.plan import Plan
from densor.transport.result import Transport
from densor.transport.solver import sinkhorn

__all__ = ["Barycenter", "Cloud", "Grid", "Plan", "Transport", "barycenter", "divergence", "sinkhorn"]

# A `Plan` that densor 0.1.0 pickled looks for the classes of its parts under these module names.
sys.modules.update({"densor.transport.problem": dual, "densor.transport.supports": geometry})
