"""The kernel compiler: index notation to fused, differentiable native code."""
