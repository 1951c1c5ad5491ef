"""Calling generated code from XLA."""
