"""Train a small convolutional network on four devices, with a batch of NaNs now and then.

`fit` skips the steps whose batch is NaN and warns of them, so the network still learns.

The data is the UCI handwritten digits (Alpaydin and Kaynak, 1998), as scikit-learn ships it.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from _shared import options, save
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import densor as dn


class Network(eqx.Module):
    """Two convolutions and a linear classifier. Dropout is applied only if the call is given a key."""

    first: eqx.nn.Conv2d
    second: eqx.nn.Conv2d
    dropout: eqx.nn.Dropout
    head: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, 3)
        self.first = eqx.nn.Conv2d(1, 8, 3, key=keys[0])
        self.second = eqx.nn.Conv2d(8, 16, 3, key=keys[1])
        self.dropout = eqx.nn.Dropout(0.2)
        self.head = eqx.nn.Linear(16 * 4 * 4, 10, key=keys[2])

    def __call__(self, image, key=None):
        features = jax.nn.relu(self.second(jax.nn.relu(self.first(image))))
        return self.head(self.dropout(features.ravel(), key=key, inference=key is None))


def loss(network, batch, key):
    images, labels = batch
    logits = jax.vmap(network)(images, jax.random.split(key, len(images)))
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def fraction_right(network, images, labels):
    return jnp.mean(jax.vmap(network)(images).argmax(1) == labels)


def main(small):
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = (digits.images[order, None] / 16).astype(np.float32), digits.target[order]
    held_out = 360

    def batch(step):
        """Return a random training batch. One batch in 50 is NaN, as if its data were corrupt."""
        rows = np.random.default_rng(step).integers(held_out, len(labels), 64)
        return images[rows] * (np.nan if step % 50 == 7 else 1), labels[rows]

    # This splits the images among the devices, and averages the devices' results.
    parallel = dn.train.Parallel(fraction_right, in_axes=(None, 0, 0), reduce="mean")

    def accuracy(run):
        return float(parallel(run.model, images[:held_out], labels[:held_out]))

    run = dn.train.fit(
        loss,
        Network(jax.random.key(0)),
        batch,
        optax.adam(3e-3),
        key=jax.random.key(1),
        steps=100 if small else 600,
        callback=lambda run: print(f"{run}: {accuracy(run):.1%} of the held-out digits are right"),
    )
    figure = Figure(figsize=(8, 4), layout="constrained")
    dn.plot.losses(run, ax=figure.subplots())
    save(figure, "build/digits.png")
    return run, accuracy(run)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    main(**options())
