"""The guard, which skips a step that produces a NaN or an infinity. Such a step is called *bad*.

`apply_if_finite` is the guard as an optax transformation. It counts bad steps as `optax.apply_if_finite` does, but
optax checks only the gradient. This guard also checks the updates and the optimizer's new state, because a finite
gradient can overflow inside the optimizer, and it records the name of the first leaf that failed. `fit` builds its own
step from this file's `ApplyIfFiniteState` and `LeafCheck`. A *check* in this file is a `LeafCheck`.
"""

from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from densor._common.arguments import as_count, check_choice
from densor._common.errors import TrainingError
from densor._common.jax_compat import is_traced, vary_like
from densor._common.pytrees import PyTree, is_array, is_inexact, named_leaves, same_structure
from densor._common.raising import raise_if

# A leaf's name is stored as this many bytes, so that the guard's state is plain arrays whose shapes do not depend on
# the model. Longer names lose their middle. The length was chosen by hand, and is part of the checkpoint format.
_NAME_BYTES = 128


class ApplyIfFiniteState(NamedTuple):
    """The state of `apply_if_finite`. The first four fields are optax's.

    Attributes:
        notfinite_count: The number of bad steps since the last good one.
        last_finite: Whether the last step was good.
        total_notfinite: The number of bad steps in all.
        inner_state: The state of the inner optimizer.
        bad_leaf_bytes: The text of `bad_leaf`, as an array of bytes.
    """

    notfinite_count: Array
    last_finite: Array
    total_notfinite: Array
    inner_state: PyTree
    bad_leaf_bytes: Array

    @property
    def bad_leaf(self) -> Any:
        """The name of the leaf that was not finite in the latest bad step, such as `"gradient['w']"`.

        It is None if no step was bad. A batch of states gives a list.
        """
        return _decode_name(self.bad_leaf_bytes)


def apply_if_finite(
    inner: optax.GradientTransformation,
    max_consecutive_errors: int,
    *,
    axis_name: Hashable | None = None,
    on_give_up: Literal["apply", "skip", "raise"] = "apply",
) -> optax.GradientTransformationExtraArgs:
    """Wrap an optimizer so that a bad step gives zero updates and leaves the optimizer's state as it was.

    A step is bad if the gradient or the updates are not finite, or if a part of the inner state stops being finite.

    Args:
        inner: Any optax transformation. Extra arguments of `update` are passed on to it.
        max_consecutive_errors: How many bad steps in a row to skip before giving up.
        axis_name: An axis of `Parallel`, `shard_map`, `pmap` or `vmap`. A step that is bad at one position along that
            axis counts as bad at all of them.
        on_give_up: What to do after giving up: "apply" the bad step as optax does, "skip" it like the earlier ones,
            or "raise" `TrainingError`.

    >>> optimizer = apply_if_finite(optax.sgd(1.0), 2)
    >>> updates, state = optimizer.update({"w": jnp.array(jnp.nan)}, optimizer.init({"w": jnp.array(0.0)}))
    >>> float(updates["w"]), state.bad_leaf
    (0.0, "gradient['w']")
    """
    inner = as_optimizer("inner", inner)
    if not is_traced(max_consecutive_errors) and max_consecutive_errors != float("inf"):
        as_count("max_consecutive_errors", max_consecutive_errors)
    check_choice("on_give_up", on_give_up, ("apply", "skip", "raise"))

    # Outside `jit`, every constant here is copied to the device, which the user's `jax.transfer_guard` may forbid.
    @jax.transfer_guard("allow")
    def init(params: PyTree) -> ApplyIfFiniteState:
        return initial_state(inner.init(params))

    @jax.transfer_guard("allow")
    def update(updates: PyTree, state: ApplyIfFiniteState, params: PyTree = None, **extra: object) -> PyTree:
        # The inner optimizer runs even on a gradient that is not finite. It may hold a collective, and if only the
        # devices with a finite gradient ran it, they would wait there for ever for the other devices.
        proposed, inner_state = inner.update(updates, state.inner_state, params, **extra)
        _check_structure(inner_state, state.inner_state)
        checks = [
            *leaf_checks("gradient", updates),
            *changed_leaf_checks("inner_state", inner_state, state.inner_state),
            *leaf_checks("updates", proposed),
        ]
        state = count_step(state, *run_checks(checks, axis_name))
        given_up = state.notfinite_count > max_consecutive_errors
        accept = (state.last_finite | given_up) if on_give_up == "apply" else state.last_finite
        proposed = jax.tree.map(lambda x: x if _is_float0(x) else jnp.where(accept, x, jnp.zeros_like(x)), proposed)
        state = state._replace(inner_state=keep_if(accept, inner_state, state.inner_state))
        return _raise_if_given_up(given_up, proposed, state) if on_give_up == "raise" else (proposed, state)

    return optax.GradientTransformationExtraArgs(init, update)


def as_optimizer(name: str, value: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Check that the argument `name` is an optax optimizer, and return a version that accepts extra arguments."""
    if not (hasattr(value, "init") and hasattr(value, "update")):
        raise TypeError(f"`{name}` must be an optax optimizer, such as optax.adam(1e-3), not {type(value).__name__}.")
    optimizer = optax.with_extra_args_support(value)

    def update(*args: PyTree, **extra: object) -> tuple[PyTree, PyTree]:
        with jax.numpy_dtype_promotion("standard"):  # optax's Adam, for one, fails under strict promotion.
            return optimizer.update(*args, **extra)

    return optax.GradientTransformationExtraArgs(optimizer.init, update)


def initial_state(inner_state: PyTree) -> ApplyIfFiniteState:
    count, total = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
    return ApplyIfFiniteState(count, jnp.array(True), total, inner_state, jnp.zeros(_NAME_BYTES, jnp.uint8))


def count_step(state: ApplyIfFiniteState, good: Array, bad_leaf: Array) -> ApplyIfFiniteState:
    """Return `state` with one more good or bad step counted. The inner state is left as it is."""
    return state._replace(
        notfinite_count=jnp.where(good, 0, optax.safe_increment(state.notfinite_count)),
        last_finite=good,
        total_notfinite=jnp.where(good, state.total_notfinite, optax.safe_increment(state.total_notfinite)),
        bad_leaf_bytes=jnp.where(good, state.bad_leaf_bytes, bad_leaf),
    )


def keep_if(accept: Array, new: PyTree, old: PyTree) -> PyTree:
    """Return `new` if `accept` is true, and otherwise `old` converted to the dtypes of `new`.

    A leaf that is not numeric always comes from `new`.
    """

    def choose(x: Array, before: Array) -> Array:
        if x is before or not (is_array(x) or isinstance(x, int | float | complex)) or _is_float0(x):
            return x
        if is_array(x) and jnp.result_type(before) != x.dtype:
            before = jnp.asarray(before).astype(jnp.result_type(x))
        return jnp.where(accept, x, before)

    return jax.tree.map(choose, new, old)


def _is_float0(leaf: object) -> bool:
    """Return whether `leaf` has the type that JAX gives to the gradient of an integer, which allows no arithmetic."""
    return getattr(leaf, "dtype", None) == jax.dtypes.float0


def _check_structure(new: PyTree, old: PyTree) -> None:
    if not same_structure(new, old):
        raise TypeError(
            "The inner optimizer changed the structure of its state, so a step cannot be rolled back. Was the state "
            f"made for other parameters?\nBefore: {jax.tree.structure(old)}\nAfter: {jax.tree.structure(new)}"
        )


def _raise_if_given_up(gave_up: Array, updates: PyTree, state: ApplyIfFiniteState) -> tuple[PyTree, ApplyIfFiniteState]:
    """Raise `TrainingError` if `gave_up` is true, even in compiled code. The caller must use the returned values."""
    evidence = (state.notfinite_count, state.bad_leaf_bytes)
    # Where `raise_if` cannot raise, as inside `Parallel`, it returns NaN and the program goes on with `failed` true.
    failed = jnp.isnan(raise_if(gave_up, jnp.float32(0), _give_up_error, evidence))
    # XLA drops a `raise_if` whose result is unused, and the caller may use only the updates or only the state. So both
    # are made to depend on `failed`. Under `vmap`, `failed` is true for every member of the batch if any gave up, so
    # `& gave_up` spares the other members. The next two lines only create that dependence, and change no value: a
    # member that gave up already has zero updates and a count above 0.
    updates = jax.tree.map(lambda x: jnp.where(failed & gave_up, 0, x) if is_inexact(x) else x, updates)
    count = jnp.maximum(state.notfinite_count, (failed & gave_up).astype(np.int32))
    return updates, state._replace(notfinite_count=count)


def _give_up_error(evidence: tuple[np.ndarray, np.ndarray]) -> TrainingError:
    """Build the error. Under `vmap` the evidence has leading axes, and the member with most bad steps is reported."""
    counts, names = evidence
    leaf = _decode_name(np.reshape(names, (-1, _NAME_BYTES))[np.argmax(counts)])
    return TrainingError(
        f"apply_if_finite gave up after {np.max(counts)} bad steps in a row. In the last, `{leaf}` was not finite.\n"
        "Lower the learning rate, clip the gradients, or look for NaNs in the data.",
        leaf=leaf,
    )


class LeafCheck(NamedTuple):
    """A leaf that must be finite for a step to be good.

    If `before` holds the leaf's previous value, only entries that got worse count: those that stopped being finite, and
    infinities that became NaN. Some optimizers keep an infinity in their state on purpose.
    """

    name: str
    value: Array
    before: Array | None = None

    def fails(self) -> Array:
        value, before = self.value, self.before
        if before is None:
            return jnp.any(~jnp.isfinite(value))
        return jnp.any(~jnp.isfinite(value) & (jnp.isfinite(before) | (jnp.isnan(value) & ~jnp.isnan(before))))


def leaf_checks(root: str, tree: PyTree) -> list[LeafCheck]:
    """Return a check for each floating-point leaf of `tree`. The leaves' names start with `root`."""
    return [LeafCheck(name, jnp.asarray(x)) for name, x in named_leaves(root, tree) if _is_float(x)]


def changed_leaf_checks(root: str, new: PyTree, old: PyTree) -> list[LeafCheck]:
    """Return a check against its old value for each floating-point leaf that the step has replaced."""
    pairs = zip(named_leaves(root, new), jax.tree.leaves(old), strict=True)
    return [LeafCheck(name, jnp.asarray(x), before) for (name, x), before in pairs if _is_float(x) and x is not before]


def _is_float(leaf: object) -> bool:
    return is_inexact(leaf) or isinstance(leaf, float | complex)


def run_checks(checks: Sequence[LeafCheck], axis_name: Hashable | None = None) -> tuple[Array, Array]:
    """Return whether all the checks pass, and the encoded name of the first leaf that fails.

    With `axis_name`, a check passes only if it does so on every device of that axis.
    """
    # This index means that no check failed. Inside `shard_map`, `vary_like` marks it as varying between devices as the
    # leaves do, because both branches of the `cond` below must return the same type.
    past_end = vary_like(jnp.int32(len(checks)), [(check.value, check.before) for check in checks])

    def first_failure() -> Array:
        index = past_end
        for n, check in reversed(list(enumerate(checks))):
            index = jnp.where(check.fails(), np.int32(n), index)
        return index

    index = lax.cond(_quick_check(checks), lambda: past_end, first_failure)
    if axis_name is not None:
        index = lax.pmin(index, axis_name)
    names = np.stack([*(_encode_name(check.name) for check in checks), _encode_name("")])
    return index == len(checks), lax.dynamic_index_in_dim(names, index, keepdims=False)


def _quick_check(checks: Sequence[LeafCheck]) -> Array:
    """Return true only if all the checks pass. False may be a false alarm, so the exact `LeafCheck.fails` must follow.

    Arrays are only summed, which is several times cheaper than the exact checks. A sum is finite only if all its terms
    are. An infinity that an optimizer keeps on purpose in an array gives a false alarm, which costs only time.
    """
    good, total = jnp.array(True), jnp.float32(0)
    for check in checks:
        if check.value.ndim == 0:  # For a scalar the exact check is cheap too, and it avoids such false alarms.
            good &= ~check.fails()
        else:
            sum_dtype = np.float32 if check.value.dtype.itemsize < 4 else None
            total += jnp.abs(jnp.sum(check.value, dtype=sum_dtype)).astype(np.float32)
    return good & jnp.isfinite(total)


def _encode_name(name: str) -> np.ndarray:
    """Return `name` as `_NAME_BYTES` bytes. A short name is padded with zeros, and a long one keeps its two ends."""
    text = name.encode()
    if len(text) > _NAME_BYTES:
        start = text[:24] + b"..."
        text = start + text[len(start) - _NAME_BYTES :]
    return np.frombuffer(text.ljust(_NAME_BYTES, b"\0"), np.uint8)


def _decode_name(encoded: Array | np.ndarray) -> Any:
    """Return the name as a string, or None if it is empty. A batch of names gives a list."""
    encoded = np.asarray(encoded, np.uint8)
    if encoded.ndim > 1:
        return [_decode_name(row) for row in encoded]
    return encoded.tobytes().rstrip(b"\0").decode(errors="ignore") or None
