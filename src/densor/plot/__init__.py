"""Pictures of results, with Matplotlib. Each function draws on `ax`, or on a new figure, and returns the axes.

For contributors: `curves` has the line plots, `images` has the heat maps, and `canvas` has the checks, legends and
notes that both use. Matplotlib is optional, so it is imported inside functions, only when something is drawn. Each
function checks its arguments before it makes a figure, so that a bad argument leaves no empty figure behind.
"""

from densor.plot.curves import chains, losses, steps
from densor.plot.images import flow, slices

__all__ = ["chains", "flow", "losses", "slices", "steps"]
