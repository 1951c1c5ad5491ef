"""Smooth a brain scan in the log domain, and show where ordinary convolution underflows.

Far from the head, the smoothed intensity is too small for float32, so convolving and then taking the log gives -inf. A
densor kernel that sums with logsumexp stays finite. The script also times that kernel against plain JAX.

The scan is the MNI152 template (ICBM 2009a, McConnell Brain Imaging Centre), which ships inside nilearn.
"""

import argparse
import functools
import re
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from _shared import options, save
from jax import Array
from matplotlib import colormaps
from matplotlib.colors import SymLogNorm
from matplotlib.figure import Figure

import densor as dn

# A Gaussian filter is separable, so this kernel convolves along one axis at a time.
log_blur = dn.define(
    """
    def log_blur(float(X, Y, Z) log_A, float(KX) kx, float(KY) ky, float(KZ) kz) -> (log_B) {
        along_x(x, y, z) logsumexp=! log_A(p, y, z) + kx(X - 1 + x - p)
        along_y(x, y, z) logsumexp=! along_x(x, p, z) + ky(Y - 1 + y - p)
        log_B(x, y, z)   logsumexp=! along_y(x, y, p) + kz(Z - 1 + z - p)
    }"""
)


def log_gaussian(size: int, sigma: float) -> Array:
    """Return the log of a normalised Gaussian filter that is long enough to reach from any voxel to any other."""
    return jax.nn.log_softmax(-0.5 * (jnp.arange(1 - size, size) / sigma) ** 2)


def as_matrix(taps: Array) -> Array:
    """Return the Toeplitz matrix of a filter: entry (x, p) is the filter's value at the offset x - p."""
    size = (len(taps) + 1) // 2
    return taps[size - 1 + jnp.arange(size)[:, None] - jnp.arange(size)]


def tiled_log_blur(volume: Array, *filters: Array) -> Array:
    """Compute `log_blur` in plain JAX. It takes 16 rows at a time, so that the terms fit in memory."""
    for taps in filters:
        rows, table = jnp.moveaxis(volume, 0, -1), as_matrix(taps)
        one_row = functools.partial(lambda table, row: jax.nn.logsumexp(row + table, axis=1), table)
        volume = jax.lax.map(one_row, rows.reshape(-1, len(table)), batch_size=16).reshape(rows.shape)
    return volume


@jax.jit
def log_of_plain_blur(volume: Array, *filters: Array) -> Array:
    """Exponentiate, convolve and take the log. The result is -inf wherever the convolution underflows."""
    volume = jnp.exp(volume)
    for taps in filters:
        volume = jnp.tensordot(volume, jnp.exp(as_matrix(taps)), (0, 1), precision="highest")
    return jnp.log(volume)


def measured(name: str, function: Callable[..., Array], *args: Array) -> tuple[np.ndarray, float]:
    """Compile and run `function`, and print its times and memory. Return its result and its run time in seconds."""
    start = time.perf_counter()
    compiled = jax.jit(function).lower(*args).compile()
    ready = time.perf_counter()
    if jax.default_backend() != "cpu":
        compiled(*args).block_until_ready()  # A GPU loads its code in the first run, which is therefore not timed.
    started = time.perf_counter()
    result = compiled(*args).block_until_ready()
    seconds, plan = time.perf_counter() - started, compiled.memory_analysis()
    megabytes = (plan.temp_size_in_bytes + plan.output_size_in_bytes) / 1e6
    print(f"{name:10} {ready - start:9.2f} s {seconds:7.3f} s {megabytes:8.0f} MB")
    return np.asarray(result), seconds


def draw(scan: np.ndarray, plain: np.ndarray, exact: np.ndarray) -> Figure:
    level = scan.shape[2] * 2 // 3
    scan, plain, exact = (volume[:, :, level].T for volume in (scan, plain, exact))
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    axes = figure.subplots(1, 3)
    axes[0].imshow(scan, origin="lower", cmap="gray")
    colours, scale = colormaps["viridis"].with_extremes(bad="crimson"), SymLogNorm(1, vmin=exact.min(), vmax=0)
    for ax, values in zip(axes[1:], (plain, exact), strict=True):
        image = ax.imshow(values, origin="lower", cmap=colours, norm=scale)
    titles = "the scan", f"convolve, then log: {np.isinf(plain).mean():.0%} is -inf (red)", "densor's log-convolution"
    for ax, title in zip(axes, titles, strict=True):
        ax.set(title=title, xticks=[], yticks=[])
    figure.colorbar(image, ax=axes[1:], label="log of the smoothed intensity", shrink=0.9)
    return figure


def compare(scan: np.ndarray, sigma: float) -> tuple[np.ndarray, np.ndarray]:
    """Time densor against tiled JAX. Return the results of the ordinary convolution and of densor's."""
    args = [jnp.log(scan), *(log_gaussian(size, sigma) for size in scan.shape)]
    print(f"{' x '.join(map(str, scan.shape))} voxels, {scan.size * sum(scan.shape) / 1e9:.1f} billion terms")
    (device,) = args[0].devices()
    backends = dict.fromkeys(re.findall(r"back end +(.*)", log_blur.explain(*args)))
    print(f"Device: {device.device_kind}. Back end: {'; '.join(backends)}.\n")
    print(f"{'':10} {'compile':>11} {'run':>9} {'memory':>11}")
    ours, seconds = measured("densor", log_blur, *args)
    theirs, their_seconds = measured("tiled JAX", tiled_log_blur, *args)
    plain = np.asarray(log_of_plain_blur(*args))
    gap = np.max(np.abs(ours - theirs) / (1 + np.abs(theirs)))
    print(f"\ndensor is {their_seconds / seconds:.1f} times as fast, and the two agree to {gap:.0e}.")
    print(f"Convolving and then taking the log gives -inf in {np.isinf(plain).mean():.0%} of the voxels.")
    print(f"densor's result is finite in {np.isfinite(ours).mean():.0%}, down to {ours.min():.0f}.")
    return plain, ours


def main(small: bool, sigma: float = 2.0, picture: str = "build/scan.png") -> tuple[np.ndarray, np.ndarray]:
    from nilearn.datasets import load_mni152_template

    stride = 2 if small else 1
    scan = load_mni152_template(resolution=1).get_fdata(dtype=np.float32)[::stride, ::stride, ::stride]
    plain, ours = compare(scan, sigma / stride)
    save(draw(scan, plain, ours), picture)
    return plain, ours


if __name__ == "__main__":
    parser = argparse.ArgumentParser(argument_default=argparse.SUPPRESS)
    parser.add_argument("--sigma", type=float, help="the Gaussian's width in mm (2)")
    parser.add_argument("--picture", help="where to save it (build/scan.png)")
    given = options(parser)
    if "sigma" in given and not given["sigma"] > 0:
        parser.error("--sigma must be above 0")
    main(**given)
