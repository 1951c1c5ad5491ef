"""Train a PyTorch network to turn noise into points on two rings, with the Sinkhorn divergence as its loss.

This example needs PyTorch, which the `torch` extra installs.
"""

import time

import jax
import torch
from _shared import options, save
from matplotlib.figure import Figure

import densor as dn
from densor.transport import Cloud

BATCH = 128


@dn.as_torch
@jax.jit
def sinkhorn_loss(x, y):
    """Return the Sinkhorn divergence between two sets of points. To its callers, this is a PyTorch function."""
    return dn.transport.divergence(Cloud(x), Cloud(y), epsilon=0.02, tol=1e-2)


class Generator(torch.nn.Module):
    """A network that maps Gaussian noise to points in the plane."""

    def __init__(self, width=64):
        super().__init__()
        nn = torch.nn
        self.layers = nn.Sequential(
            nn.Linear(4, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2)
        )

    def forward(self, count):
        return self.layers(torch.randn(count, 4))


def rings(count):
    """Return `count` random points near two circles of radius 1, half of them on each."""
    angle = 2 * torch.pi * torch.rand(count)
    centre = torch.where(torch.arange(count) % 2 == 0, -1.0, 1.0)
    return torch.stack([centre + angle.cos(), angle.sin()], 1) + 0.03 * torch.randn(count, 2)


def train(model, steps):
    """Train `model` in place, and return the loss of each step."""
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = sinkhorn_loss(model(BATCH), rings(BATCH))
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses


def draw(points, target, losses):
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    left.scatter(*target.T, s=4, color="0.75", linewidths=0)
    left.scatter(*points.T, s=4, linewidths=0)
    left.set(title="generated points, and the target in grey", aspect=1)
    right.semilogy(losses)
    right.set(xlabel="step", ylabel="divergence between two batches")
    return figure


def main(small):
    # The network is too small to gain from PyTorch's threads, which would compete with JAX's for the cores.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, start = Generator(), time.perf_counter()
    losses = train(model, steps=300 if small else 3000)
    print(f"The divergence fell from {losses[0]:.2g} to {losses[-1]:.2g} in {time.perf_counter() - start:.1f} s.")
    points, target = model(2000).detach().numpy(), rings(2000).numpy()
    save(draw(points, target, losses), "build/torch_generator.png")
    return points, target


if __name__ == "__main__":
    main(**options())
