"""The parts of code generation that the `cpu` and `cuda` back ends have in common.

  nest       lowers a comprehension, `out[subscripts] op= term`, to a loop nest that reads arrays by flat offsets
  ops        the LLVM code and the cost of each elementwise operation
  emitter    emits an expression at given values of the indices, for one vector or one GPU thread
  reducers   emits the accumulator of each reduction
  smallest   emits the accumulator that keeps the k smallest terms
  culling    emits a loop that skips the tiles whose terms cannot affect a reduction

Each back end adds a *schedule*, which orders and blocks the loops, and then emits those loops around these parts.
"""
