"""The rules that JAX needs of a primitive: forward-mode differentiation, transposition and batching.

The primitive computes a *comprehension*: `out[subscripts] op= term`, for every combination of the values of some loop
variables. The loop variables are called *indices*, the set of combinations is their *box*, and the *term* is a scalar
expression that reads elements of the operands. Each operand is named by a number, its *slot*. See
`ir/comprehension.py`.

Each rule maps a comprehension to further comprehensions. So derivatives of every order are fused kernels too, and store
no array that is larger than their operands and results. JAX builds reverse mode from forward mode and transposition.
"""
