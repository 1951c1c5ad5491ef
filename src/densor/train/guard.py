"""The optax transformation that skips non-finite steps."""

from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from densor._common.arguments import as_count, check_choice
from densor._common.errors import TrainingError
from densor._common.jax_compat import is_traced
from densor._common.pytrees import is_inexact, same_structure
from densor._common.raising import raise_if
from densor.train import finite

_ON_GIVE_UP = ("apply", "skip", "raise")


class ApplyIfFiniteState(NamedTuple):
    """The state of `apply_if_finite`. The first four fields are optax's.

    Attributes:
        notfinite_count: The number of bad steps since the last good one.
        last_finite: Whether the last step was good.
        total_notfinite: The number of bad steps in all.
        inner_state: The state of the inner optimizer.
        bad_leaf_bytes: `bad_leaf`, as an array.
    """

    notfinite_count: Array
    last_finite: Array
    total_notfinite: Array
    inner_state: Any
    bad_leaf_bytes: Array

    @property
    def bad_leaf(self) -> Any:
        """What spoiled the latest bad step, such as `"gradient['w']"`, or None. A batch of states gives a list."""
        return finite.decode(self.bad_leaf_bytes)


def initial(inner_state: Any) -> ApplyIfFiniteState:
    count, total = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
    return ApplyIfFiniteState(count, jnp.array(True), total, inner_state, jnp.zeros(finite.NAME_BYTES, jnp.uint8))


def counted(state: ApplyIfFiniteState, good: Array, bad_leaf: Array) -> ApplyIfFiniteState:
    """`state` after one more step, but for its inner state."""
    return state._replace(
        notfinite_count=jnp.where(good, 0, optax.safe_increment(state.notfinite_count)),
        last_finite=good,
        total_notfinite=jnp.where(good, state.total_notfinite, optax.safe_increment(state.total_notfinite)),
        bad_leaf_bytes=jnp.where(good, state.bad_leaf_bytes, bad_leaf),
    )


def as_optimizer(name: str, value: Any) -> optax.GradientTransformationExtraArgs:
    if not (hasattr(value, "init") and hasattr(value, "update")):
        raise TypeError(f"`{name}` must be an optax optimizer, such as optax.adam(1e-3), not {type(value).__name__}.")
    optimizer = optax.with_extra_args_support(value)

    def update(*args: Any, **extra: Any) -> tuple[Any, Any]:
        with jax.numpy_dtype_promotion("standard"):  # optax's Adam, for one, fails under strict promotion.
            return optimizer.update(*args, **extra)

    return optax.GradientTransformationExtraArgs(optimizer.init, update)


def apply_if_finite(
    inner: optax.GradientTransformation,
    max_consecutive_errors: int,
    *,
    axis_name: Hashable | None = None,
    on_give_up: Literal["apply", "skip", "raise"] = "apply",
) -> optax.GradientTransformationExtraArgs:
    """Wrap an optimizer so that a bad step gives zero updates and leaves its state as it was.

    A step is bad if the gradient or the updates are not finite, or if a part of the inner state stops being finite.

    Args:
        inner: Any optax transformation. Extra arguments of `update` are passed on to it.
        max_consecutive_errors: How many bad steps in a row to skip before giving up.
        axis_name: An axis of `Parallel`, `shard_map`, `pmap` or `vmap`. A step that is bad anywhere on it is bad
            everywhere.
        on_give_up: "apply" the bad step as optax does, go on to "skip" it, or "raise" `TrainingError`.

    >>> optimizer = apply_if_finite(optax.sgd(1.0), 2)
    >>> updates, state = optimizer.update({"w": jnp.array(jnp.nan)}, optimizer.init({"w": jnp.array(0.0)}))
    >>> float(updates["w"]), state.bad_leaf
    (0.0, "gradient['w']")
    """
    inner = as_optimizer("inner", inner)
    if not is_traced(max_consecutive_errors) and max_consecutive_errors != float("inf"):
        as_count("max_consecutive_errors", max_consecutive_errors)
    check_choice("on_give_up", on_give_up, _ON_GIVE_UP)

    # Outside `jit`, every constant in the code is a transfer to the device, which a transfer guard would refuse.
    @jax.transfer_guard("allow")
    def init(params: Any) -> ApplyIfFiniteState:
        return initial(inner.init(params))

    @jax.transfer_guard("allow")
    def update(updates: Any, state: ApplyIfFiniteState, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        # The inner optimizer always runs, so that devices that disagree never wait for each other inside it.
        proposed, inner_state = inner.update(updates, state.inner_state, params, **extra)
        _check_structure(inner_state, state.inner_state)
        among = [
            *finite.suspects("gradient", updates),
            *finite.changed_suspects("inner_state", inner_state, state.inner_state),
            *finite.suspects("updates", proposed),
        ]
        state = counted(state, *finite.first_bad(among, axis_name))
        given_up = state.notfinite_count > max_consecutive_errors
        accept = state.last_finite | given_up if on_give_up == "apply" else state.last_finite
        proposed = finite.zero_unless(accept, proposed)
        state = state._replace(inner_state=finite.keep_if(accept, inner_state, state.inner_state))
        return _raise_if(given_up, proposed, state) if on_give_up == "raise" else (proposed, state)

    return optax.GradientTransformationExtraArgs(init, update)


def _check_structure(new: Any, old: Any) -> None:
    if not same_structure(new, old):
        raise TypeError(
            "The inner optimizer changed the structure of its state, so a step cannot be rolled back. Was the state "
            f"made for other parameters?\nBefore: {jax.tree.structure(old)}\nAfter: {jax.tree.structure(new)}"
        )


def _raise_if(given_up: Array, updates: Any, state: ApplyIfFiniteState) -> tuple[Any, ApplyIfFiniteState]:
    evidence = (state.notfinite_count, state.bad_leaf_bytes)
    failed = jnp.isnan(raise_if(given_up, jnp.float32(0), _gave_up, evidence))
    # Whichever of the two results is used must depend on the check. This changes neither.
    updates = jax.tree.map(lambda x: jnp.where(failed & given_up, 0, x) if is_inexact(x) else x, updates)
    count = jnp.maximum(state.notfinite_count, (failed & given_up).astype(np.int32))
    return updates, state._replace(notfinite_count=count)


def _gave_up(evidence: tuple[Array, Array]) -> TrainingError:
    counts, names = np.ravel(evidence[0]), np.reshape(evidence[1], (-1, finite.NAME_BYTES))
    leaf = finite.decode(names[counts.argmax()])
    return TrainingError(
        f"apply_if_finite gave up after {counts.max()} bad steps in a row. In the last, `{leaf}` was not finite.\n"
        "Lower the learning rate, clip the gradients, or look for NaNs in the data.",
        leaf=leaf,
    )
