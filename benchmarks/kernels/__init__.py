"""Benchmarks of the kernel compiler."""
