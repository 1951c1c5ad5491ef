"""Continuous normalizing flows, along any field or along the gradient of a potential."""

from densor.flows.cnf import CNF
from densor.flows.fields import GradientField, MLPField
from densor.flows.losses import flow_matching_loss, likelihood_loss
from densor.flows.potential import MLPPotential

__all__ = ["CNF", "GradientField", "MLPField", "MLPPotential", "flow_matching_loss", "likelihood_loss"]
