"""Entropic optimal transport between point clouds and between grids, in memory linear in their sizes.

For contributors: the terms are those of Peyré and Cuturi, "Computational Optimal Transport" (2019). There is one file
for each algorithm: `solver.py` for `sinkhorn`, `divergences.py` and `barycenters.py`, which is helped by
`barycenter_iteration.py` and `barycenter_derivatives.py`. A call of `sinkhorn` passes through the other files in this
order.

1. `measures.py` holds the user's `Cloud` and `Grid`. `options.py` checks the other arguments, and `costs.py` traces a
   user's cost function. `size_classes.py` pads the clouds of a direct call, and `dual.py` makes a `Problem` of it all.
2. `multiscale.py` makes coarser versions of a large problem, which are solved first.
3. `iteration.py` repeats the algorithm's pure step until it converges, and `anderson.py` accelerates that. Nearly all
of
   a step's work is in applying the Gibbs kernel `exp(-|x - y|^2 / epsilon)`, which `geometry.py` does. The step's
   inputs go through `stop_gradient`, so no iteration is ever differentiated.
4. `derivatives.py` gives the solution its derivatives, by implicit differentiation.
5. `result.py` and `plan.py` undo the centring and sorting of the points that `dual.py` did.
6. `diagnostics.py` warns if the result cannot be trusted.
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

# A `Plan` pickled by the first release refers to the classes of `dual` and `geometry` by these older module names.
sys.modules.update({"densor.transport.problem": dual, "densor.transport.supports": geometry})
