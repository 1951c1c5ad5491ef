"""The rules that JAX needs of a primitive: forward-mode differentiation, transposition and batching.

Each rule maps a comprehension to further comprehensions. So derivatives of every order are fused kernels too, and need
no more memory than their inputs and results do. JAX builds reverse mode from the first two rules.
"""
