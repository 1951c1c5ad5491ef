"""Log-domain operators and nearest neighbours, which are differentiable to any order and take linear memory.

For contributors: each operator checks its arguments in Python, and then calls a jitted function that runs kernels.
`convolution.py` holds the operator on grids, `point_clouds.py` the sums over scattered points, and `neighbours.py` the
search among them. `space_filling.py` sorts points so that kernels can skip most pairs, and `inputs.py` checks
arguments. `densor.transport` also uses `space_filling.py` and `inputs.py`.
"""

from densor.ops.convolution import log_conv
from densor.ops.neighbours import nearest
from densor.ops.point_clouds import mixture_log_prob, softmin

__all__ = ["log_conv", "mixture_log_prob", "nearest", "softmin"]
