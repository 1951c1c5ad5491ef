"""The front end: from text and argument shapes to a plan of comprehensions."""
