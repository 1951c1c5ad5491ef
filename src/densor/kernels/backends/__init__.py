"""The back ends, which compute a comprehension: one array, given as `out[subscripts] op= term`.

They know nothing of differentiation or batching.

dispatch   chooses a back end while JAX lowers a program, when the platform is known
split      divides the terms among several devices, each of which runs a back end on its part
cpu        generates vector code through LLVM, which runs on XLA's threads
cuda       generates a CUDA kernel through LLVM
codegen    the loop nests, expressions and reductions that `cpu` and `cuda` have in common
xla        computes the terms tile by tile with JAX operations, or calls XLA's own routines, and so runs on any device
route      the interface of a back end's plan for one comprehension
"""
