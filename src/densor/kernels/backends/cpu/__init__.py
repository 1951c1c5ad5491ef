"""The `cpu` back end, which generates explicit vector code through LLVM and runs it on XLA's threads.

  backend              turns a comprehension into a custom call, and decides whether a shortcut (see below) applies
  schedule             the loop structure of an ordinary dense kernel, and its vocabulary: start with this file
  scheduler            searches for the cheapest schedule, with the estimates of `cost_model`
  dense, inner_loops   emit the outer and the inner loops of a dense kernel
  pair_tiles           schedules and emits a dense kernel that holds matrix products
  scatter              schedules and emits a scatter

A comprehension, `out[subscripts] op= term`, is *dense* if each output subscript is a different index that spans its
whole axis, and otherwise a *scatter*. `codegen/nest.py` lowers either kind to a loop *nest*.

A *shortcut* computes a reduction with less work than its terms would take one by one. There are two shortcuts. Both
look at the structure of a nest and never at a particular formula, so they apply to derivatives too.

  separable_terms, factorised_product   turn a sum of exponentials into a matrix product
  ../codegen/culling                    skips tiles of terms that cannot affect the result

The work is split into parallel tasks by its estimated cost and never by the number of threads, and partial results are
merged in a fixed order. So the number of threads does not change any bit of the result.
"""
