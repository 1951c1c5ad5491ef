"""Two small runs of `fit` on flows, and the script that made flow_checkpoints_version_1.zip from them.

The archive was made by running `python flow_checkpoints.py flow_checkpoints_version_1` with the release of densor 0.1.0
on the path, so this file uses only that release's public API. Do not make it again with a later densor, because it
stands for the checkpoints that users already have.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax

import densor as dn

FIELDS = {
    "mlp": lambda key: dn.flows.MLPField(2, 3, 2, key=key),
    "gradient": lambda key: dn.flows.GradientField(dn.flows.MLPPotential(2, 3, 2, key=key)),
}
POINTS = np.linspace(-1, 2, 16, dtype=np.float32).reshape(8, 2)


def fit_flow(name, directory, seed):
    """Train a flow whose first weights come from `seed` for three steps, or load that run from `directory`."""
    flow = dn.flows.CNF(FIELDS[name](jax.random.key(seed)), 2, mean=0.5, scale=2.0)
    optimizer = dn.train.apply_if_finite(optax.adam(0.05), 3)
    options = {"key": jax.random.key(0), "steps": 3, "devices": 1, "checkpoint_dir": directory, "checkpoint_every": 3}
    return dn.train.fit(dn.flows.flow_matching_loss, flow, POINTS, optimizer, **options)


def named_arrays(result):
    """Return every array of the model, the optimizer's state and the history, by its path."""
    tree = {"model": result.model, "opt_state": result.opt_state, "losses": result.losses, "skipped": result.skipped}
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path): np.asarray(leaf) for path, leaf in leaves if hasattr(leaf, "dtype")}


def main(archive):
    with tempfile.TemporaryDirectory() as root:
        for name in FIELDS:
            result = fit_flow(name, Path(root, name), seed=0)
            np.savez(Path(root, f"{name}.npz"), velocity=result.model.velocity(0.3, POINTS), **named_arrays(result))
        shutil.make_archive(archive, "zip", root)


if __name__ == "__main__":
    main(sys.argv[1])
