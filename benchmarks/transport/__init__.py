"""Sinkhorn against OTT-JAX, POT and GeomLoss."""
