"""The `cpu` back end: explicit vector code through LLVM, called by XLA."""
