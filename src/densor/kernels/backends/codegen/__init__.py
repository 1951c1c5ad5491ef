"""What the `cpu` and `cuda` back ends share: expressions and reductions as LLVM code."""
