"""Log-domain operators, which are differentiable to any order and take memory linear in their inputs.

For contributors: each operator checks its arguments in Python, and then calls a jitted function that runs kernels
written in densor's index notation (`docs/language.md`). The compiler differentiates the kernels, so no operator has a
derivative rule of its own. `convolution.py` holds the operator on grids, and `point_clouds.py` holds those on scattered
points. `inputs.py` holds the argument checks, which `densor.transport` uses too.
"""

from densor.ops.convolution import log_conv
from densor.ops.point_clouds import mixture_log_prob, softmin

__all__ = ["log_conv", "mixture_log_prob", "softmin"]
