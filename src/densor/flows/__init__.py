"""Continuous normalizing flows, along any field or along the gradient of a potential.

For contributors: `cnf.py` holds the class `CNF` and the checks of its input, and `units.py` standardises the data.
`dynamics.py` holds the ODE of one point and solves it for a batch. `fields.py` and `potential.py` are velocity fields
built on the perceptron in `network.py`, and `smoothness.py` looks for kinks in a potential. `losses.py` has the losses
for training. Pickles record the file that defines each class, and checkpoints record the names of its attributes, so
renaming either breaks saved flows.
"""

from densor.flows.cnf import CNF
from densor.flows.fields import GradientField, MLPField
from densor.flows.losses import flow_matching_loss, likelihood_loss
from densor.flows.potential import MLPPotential

__all__ = ["CNF", "GradientField", "MLPField", "MLPPotential", "flow_matching_loss", "likelihood_loss"]
