"""The `xla` back end: comprehensions as tiled `lax` operations, for any device."""
