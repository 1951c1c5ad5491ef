"""The back ends, which compute a comprehension. They know nothing of differentiation or batching.

dispatch   chooses a back end while JAX lowers a program, when the platform is known
cpu        generates vector code through LLVM, which runs on XLA's threads
cuda       generates a CUDA kernel through LLVM
codegen    the loop nests, expressions and reductions that `cpu` and `cuda` have in common
xla        uses JAX operations on tiles, or XLA's own routines, and so runs on any device
"""
