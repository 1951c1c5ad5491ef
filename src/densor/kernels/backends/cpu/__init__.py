"""The `cpu` back end, which generates explicit vector code through LLVM and runs it on XLA's threads.

  backend              turns a comprehension into a custom call, and decides whether a shortcut applies
  schedule             the loop structure of every dense kernel, and the terms used for it here: start with this file
  scheduler            searches for the cheapest schedule, with the estimates of `cost_model`
  dense, inner_loops   emit the outer and the inner loops of a dense kernel
  scatter              schedules and emits a scatter

A *shortcut* computes a sum of exponentials with less than one exponential for each term. There are two. Both look at
the structure of a nest and never at a particular formula, so they apply to derivatives too.

  separable_terms, factorised_product   turn the sum into a matrix product
  culling                               skips tiles of terms that are too small to count

The work is split into tasks by its size alone, and partial results are merged in a fixed order. So the number of
threads does not change a bit of the result.
"""
