"""What `map_reduce` means, written with nested `vmap`s and no part of densor."""

import jax
import jax.numpy as jnp
import numpy as np


def nested_vmaps(fn, signature, reduce="sum"):
    left, right = signature.split("->")
    entries, kept = [[] if e.strip() == "_" else e.split() for e in left.split(",")], right.split()
    order = list(dict.fromkeys(kept + [name for entry in entries for name in entry]))
    axes = tuple(range(len(kept), len(order)))
    for depth in reversed(range(len(order))):
        remaining = [[name for name in entry if name not in order[:depth]] for entry in entries]
        fn = jax.vmap(fn, [own.index(order[depth]) if order[depth] in own else None for own in remaining])

    def mean(logits, values):
        logits = jnp.expand_dims(logits, range(len(order), len(order) + values.ndim - logits.ndim))
        return (jax.nn.softmax(logits, axes) * values).sum(axes)

    def extreme(terms):
        """Under `jit`, the gradient of `jnp.min` is NaN if XLA computes the terms twice and rounds them differently."""
        flat = terms.reshape(*terms.shape[: len(kept)], -1, *terms.shape[len(order) :])
        winners = getattr(jnp, f"arg{reduce}")(flat, len(kept), keepdims=True)
        return jnp.take_along_axis(flat, winners, len(kept)).squeeze(len(kept))

    def kernel(*args):
        terms = fn(*args)
        if reduce == "softmax":
            return jax.tree.map(lambda values: mean(terms[0], values), terms[1])
        if not isinstance(reduce, str):
            terms = jax.tree.map(lambda x: jnp.moveaxis(x, axes[0], -1), terms)
            indices = jax.tree.map(lambda x: jnp.argsort(x, stable=True)[..., : reduce.k], terms)
            return jax.tree.map(lambda x, at: jnp.take_along_axis(x, at, -1), terms, indices), indices
        if reduce in ("min", "max"):
            return jax.tree.map(extreme, terms)
        function = jax.nn.logsumexp if reduce == "logsumexp" else getattr(jnp, reduce)
        return jax.tree.map(lambda x: function(x, axes[0] if reduce.startswith("arg") else axes), terms)

    return kernel


def derivatives(kernel, args, order=2):
    """Return the kernel's results, and the gradient and a Hessian product of a nonlinear function of them."""

    def loss(args):
        results = kernel(*args)
        floats = [x for x in jax.tree.leaves(results) if jnp.issubdtype(x.dtype, jnp.floating)]
        return sum((jnp.sin(x + jnp.arange(x.size).reshape(x.shape)).sum() for x in floats), 0.0), results

    def all_of(args):
        gradient = jax.grad(loss, has_aux=True)
        if order == 1:
            return gradient(args)
        return jax.jvp(gradient, (args,), (jax.tree.map(jnp.cos, args),), has_aux=True)

    return jax.jit(all_of)(args)


def assert_trees_close(found, expected, tolerance=1e-10):
    """The tolerance is relative to the largest entry of each array, or to 1."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert a.shape == b.shape
        scale = np.abs(np.nan_to_num(np.asarray(b, float), posinf=0, neginf=0)).max(initial=1)
        np.testing.assert_allclose(np.asarray(a, float), np.asarray(b, float), rtol=0, atol=tolerance * scale)
