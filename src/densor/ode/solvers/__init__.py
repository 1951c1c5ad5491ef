"""The methods of integration. A method computes one step, and knows nothing of loops, saving or derivatives.

To add an explicit Runge-Kutta method, write its `Tableau`. Any other method subclasses `Solver` in `base.py` as a
frozen dataclass. It sets `order`, `interpolant_order` and `error_order`, and defines `step` and `interpolant`. A step
returns its error estimates as vectors, so that a probe can differentiate them. Its `memory`, which the next step
receives, is the field at the new state, unless the class also defines `start` and `slope`. Saving, events, both
adjoints and the diagnosis then work. Add the method to `STEPS` in tests/ode/test_methods.py, which measures its orders.
"""
