"""The Sinkhorn divergence and the barycentre of the grey matter and the white matter of a brain, at 1 mm.

The maps are those of the MNI152 template (ICBM 2009a, McConnell Brain Imaging Centre), which ship inside nilearn.
"""

import argparse
import time
from pathlib import Path

import jax
import numpy as np

from densor.transport import Grid, barycenter, divergence


def compare(
    grey: np.ndarray, white: np.ndarray, spacing: float, epsilon: float
) -> tuple[float, np.ndarray, np.ndarray]:
    """The divergence, its gradient with respect to the grey matter, and the barycentre."""
    a, b = Grid(grey, spacing), Grid(white, spacing)
    start = time.perf_counter()
    value, slope = jax.value_and_grad(divergence)(a, b, epsilon=epsilon, tol=1e-2)
    print(f"divergence {value:.2f} mm², a distance of {value**0.5:.2f} mm, in {time.perf_counter() - start:.0f} s")
    start = time.perf_counter()
    middle = barycenter([a, b], epsilon=epsilon, tol=1e-2)
    print(f"{middle}, in {time.perf_counter() - start:.0f} s")
    return float(value), np.asarray(slope.density) * grey.sum(), np.asarray(middle.density)


def draw(grey: np.ndarray, white: np.ndarray, slope: np.ndarray, middle: np.ndarray, path: Path) -> None:
    from matplotlib.colors import CenteredNorm
    from matplotlib.figure import Figure

    cut = np.s_[:, :, grey.shape[2] // 2]
    figure = Figure(figsize=(13, 4), layout="constrained")
    axes = figure.subplots(1, 4)
    for ax, volume in zip(axes, (grey, middle, white), strict=False):
        ax.imshow(volume[cut].T, origin="lower", cmap="gray")
    inside = np.where(grey + white > 0.1, slope, np.nan)
    image = axes[3].imshow(inside[cut].T, origin="lower", cmap="coolwarm", norm=CenteredNorm())
    figure.colorbar(image, ax=axes[3], label="mm² for each unit of mass", shrink=0.8)
    titles = "grey matter", "their barycentre", "white matter", "the cost of adding grey matter"
    for ax, title in zip(axes, titles, strict=True):
        ax.set(title=title, xticks=[], yticks=[])
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stride", type=int, default=1, choices=range(1, 9), help="take every n-th voxel")
    parser.add_argument("--epsilon", type=float, default=16.0, help="in mm²")
    parser.add_argument("--picture", type=Path, default=Path("build/brain_transport.png"))
    options = parser.parse_args()
    from nilearn.datasets import load_mni152_gm_template, load_mni152_wm_template

    every = (slice(None, None, options.stride),) * 3
    grey, white = (
        load(resolution=1).get_fdata(dtype=np.float32)[every].clip(0)
        for load in (load_mni152_gm_template, load_mni152_wm_template)
    )
    print(f"{' x '.join(map(str, grey.shape))} voxels")
    _, slope, middle = compare(grey, white, options.stride, options.epsilon)
    draw(grey, white, slope, middle, options.picture)
    print(f"Saved {options.picture}")


if __name__ == "__main__":
    main()
