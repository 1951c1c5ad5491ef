"""Calling generated code from a program that XLA has compiled. Nothing here is public.

The package takes LLVM code from `densor.llvm`, and knows nothing of what that code computes.

  cpu_jit      assembles parallel stages into a module, compiles it, and registers it as a custom call
  ffi          the layout of XLA's foreign function interface, and the handler that XLA calls
  runtime.ll   the code that all handlers call, which runs tasks on XLA's thread pool
  ptx_launch   launches a CUDA kernel

XLA supports a version of its foreign function interface for about a year, and its PTX launcher is internal. So a caller
needs a fallback for the day that either is refused.
"""
