"""The ways to write a kernel."""
