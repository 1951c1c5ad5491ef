"""Benchmarks of Sinkhorn's algorithm against OTT-JAX, POT and GeomLoss."""
