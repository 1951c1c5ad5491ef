"""Differentiation, transposition and batching, each from comprehensions to comprehensions."""
