"""The `cuda` back end, which generates a CUDA kernel through LLVM and has XLA launch it.

  backend        turns a comprehension (`out[subscripts] op= term`) into a launch and the JAX operations around it
  schedule       the structure of an ordinary kernel, and the rules that choose its sizes: start with this file
  grid           emits the loops of such a kernel
  tiles          copies to shared memory the parts of operands that a block of threads reuses
  packing        chooses the matrix products that run on tensor cores, and lays out their operands
  tensor_cores   emits the loops of a kernel that has such products
  accumulators   folds the terms and writes the results, for both kinds of kernel
  trial          checks at first use that kernels run correctly on the real card

In the PTX, every floating-point multiplication and addition has an explicit rounding mode, as in `mul.rn`. That stops
NVIDIA's assembler `ptxas` from fusing them, so a derivative kernel rounds a term exactly as the original kernel did.
"""
