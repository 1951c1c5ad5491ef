"""Entropic optimal transport between point clouds and between grids, in linear memory."""

from densor.transport.api import divergence, sinkhorn
from densor.transport.barycenters import Barycenter, barycenter
from densor.transport.measures import Cloud, Grid
from densor.transport.plan import Plan
from densor.transport.result import Transport

__all__ = ["Barycenter", "Cloud", "Grid", "Plan", "Transport", "barycenter", "divergence", "sinkhorn"]
