"""Benchmarks of densor against its peers. Run `python -m benchmarks [section ...]` on an idle machine."""
