"""Continuous normalizing flows, which model a density by moving normal samples along the solutions of an ODE.

The ODE's velocity is any function of time and position (a *field*), or minus the gradient of a scalar function (a
*potential*).

For contributors: `cnf.py` holds the class `CNF` and the checks of its input, and `units.py` standardises the data.
`dynamics.py` holds the ODE of one point and solves it for a batch. `fields.py` and `potential.py` are velocity fields
built on the perceptron in `network.py`, and `smoothness.py` looks for places where a potential is not smooth.
`losses.py` has the losses for training. Pickles record the file that defines each class, and training checkpoints
record the names of the class's attributes. So renaming such a file or attribute breaks saved flows.
"""

from densor.flows.cnf import CNF
from densor.flows.fields import GradientField, MLPField
from densor.flows.losses import flow_matching_loss, likelihood_loss
from densor.flows.potential import MLPPotential

__all__ = ["CNF", "GradientField", "MLPField", "MLPPotential", "flow_matching_loss", "likelihood_loss"]
