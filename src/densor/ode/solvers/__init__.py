"""The methods of integrating an ODE. A method computes one step, and knows nothing of loops, saving or derivatives.

To add an explicit Runge-Kutta method, write its `Tableau`. Any other method subclasses `Solver` in `base.py` as a
frozen dataclass. It sets `order`, `interpolant_order` and `error_order`, and defines `step` and `interpolant`. A step
returns its error estimates as vectors, so that `ode/probes.py` can differentiate them to estimate the error of
derivatives. The step also returns a `memory`, which the next step receives. The memory must be the ODE's right-hand
side at the new state, unless the class also defines `start` and `slope`. Saved output, events, gradients and the
diagnosis of failures then work with no further code. Add the method to `STEPS` in tests/ode/test_methods.py, which
measures its orders of convergence.
"""
