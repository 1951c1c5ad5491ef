"""The front ends, which are the ways to write a kernel. Each one produces a `kernels.ir.program.Program`."""
