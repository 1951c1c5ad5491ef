"""Compare the grey matter of a brain with its white matter by optimal transport, at a resolution of 1 mm.

The script computes the Sinkhorn divergence between the two maps, its gradient, and their barycentre, which is the shape
halfway between them.

The maps are those of the MNI152 template (ICBM 2009a, McConnell Brain Imaging Centre), which ship inside nilearn.
"""

import time

import jax
import numpy as np
from _shared import options, save
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure

from densor.transport import Grid, barycenter, divergence


def compare(grey, white, spacing, epsilon):
    """Return the divergence, its gradient with respect to the grey matter, and the barycentre."""
    a, b = Grid(grey, spacing), Grid(white, spacing)
    start = time.perf_counter()
    value, gradient = jax.value_and_grad(divergence)(a, b, epsilon=epsilon, tol=1e-2)
    print(f"divergence {value:.2f} mm², a distance of {value**0.5:.2f} mm, in {time.perf_counter() - start:.0f} s")
    start = time.perf_counter()
    middle = barycenter([a, b], epsilon=epsilon, tol=1e-2)
    print(f"{middle}, in {time.perf_counter() - start:.0f} s")
    # `divergence` scales each map to mass 1. The factor gives the gradient for each unit of that scaled mass.
    return float(value), np.asarray(gradient.density) * grey.sum(), np.asarray(middle.density)


def draw(grey, white, gradient, middle):
    """Draw the middle slice of each volume."""
    cut = np.s_[:, :, grey.shape[2] // 2]
    figure = Figure(figsize=(13, 4), layout="constrained")
    axes = figure.subplots(1, 4)
    for ax, volume in zip(axes, (grey, middle, white), strict=False):
        ax.imshow(volume[cut].T, origin="lower", cmap="gray")
    inside = np.where(grey + white > 0.1, gradient, np.nan)
    image = axes[3].imshow(inside[cut].T, origin="lower", cmap="coolwarm", norm=CenteredNorm())
    figure.colorbar(image, ax=axes[3], label="mm² for each unit of mass", shrink=0.8)
    titles = "grey matter", "their barycentre", "white matter", "the cost of adding grey matter"
    for ax, title in zip(axes, titles, strict=True):
        ax.set(title=title, xticks=[], yticks=[])
    return figure


def main(small):
    from nilearn.datasets import load_mni152_gm_template, load_mni152_wm_template

    stride = 3 if small else 1
    grey, white = (
        load(resolution=1).get_fdata(dtype=np.float32)[::stride, ::stride, ::stride].clip(0)
        for load in (load_mni152_gm_template, load_mni152_wm_template)
    )
    print(f"{' x '.join(map(str, grey.shape))} voxels")
    value, gradient, middle = compare(grey, white, stride, epsilon=16.0)
    save(draw(grey, white, gradient, middle), "build/brain_transport.png")
    return value, middle


if __name__ == "__main__":
    main(**options())
