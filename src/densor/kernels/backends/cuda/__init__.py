"""The `cuda` back end: PTX from LLVM, launched by XLA."""
