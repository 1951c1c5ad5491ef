"""Benchmarks of NUTS against BlackJAX, NumPyro and nutpie."""
