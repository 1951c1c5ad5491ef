"""Benchmarks of the ODE solvers."""
