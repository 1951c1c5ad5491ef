"""Writing LLVM IR from Python, and compiling it for a CPU or a GPU."""
