"""The `cuda` back end, which generates a CUDA kernel through LLVM and has XLA launch it.

  backend    turns a comprehension into a launch, and the JAX operations around it
  schedule   the structure of every kernel, and the rules that choose its sizes: start with this file
  grid       emits the code of a thread
  tiles      copies the operands that a block reuses to shared memory
  trial      checks at first use that kernels run correctly on the real card

In the PTX, every multiplication and addition names its rounding, which stops `ptxas` from fusing them. So a derivative
kernel rounds a term exactly as its function did.
"""
