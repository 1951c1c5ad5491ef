"""The one intermediate form: comprehensions over boxes of indices, with concrete sizes."""
