"""Log-domain operators, written in the kernel language: differentiable to any order, in linear memory."""

from densor.ops.convolution import log_conv
from densor.ops.distances import softmin
from densor.ops.mixtures import mixture_log_prob

__all__ = ["log_conv", "mixture_log_prob", "softmin"]
