"""One guarded data-parallel step of `fit`, as each device runs it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import Mesh

from densor._common.arguments import call_user_function
from densor._common.errors import warn
from densor._common.pytrees import Partitioned, is_array, is_inexact, is_key, named_leaves, numbers_as_arrays, partition
from densor.train import finite, guard, nesting
from densor.train.devices import own_stream

AXIS = "batch"
MOST_STEPS = 512  # in one call


class Carry(NamedTuple):
    """All that the next step needs, equal on every device."""

    model: Partitioned
    state: Partitioned
    guard: guard.ApplyIfFiniteState
    key: Array


class Record(NamedTuple):
    loss: Any
    metrics: Any
    skipped: Any


def trainable(model: Any) -> Any:
    """The tree that the optimizer sees: the model, with None for all but its floating-point arrays."""
    return jax.tree.map(lambda x: x if is_inexact(x) else None, model)


def _with_params(model: Any, params: Any) -> Any:
    return partition(model, is_inexact).static.fill(jax.tree.leaves(params))


@dataclasses.dataclass(frozen=True)
class Trainer:
    """What a compiled step depends on, beside the types of its arrays."""

    loss_fn: Callable[..., Any]
    optimizer: Any
    has_aux: bool
    has_state: bool
    max_consecutive_errors: int
    mesh: Mesh
    in_place: bool = False  # a bad step spoils the arrays, and the caller must go back

    def step(self, carry: Carry, batch: Any, key: Array) -> tuple[Carry, Record]:
        model, state = carry.model.combine(), carry.state.combine()
        params = trainable(model)

        def evaluate(params: Any) -> Any:
            return self._loss_and_gradient(params, model, state, batch, key)

        loss, gradient, metrics, new_state = evaluate(params)
        updates, inner = guard.as_optimizer("optimizer", self.optimizer).update(
            gradient, carry.guard.inner_state, params, value=loss, grad=gradient, value_fn=_objective(evaluate)
        )
        inner = jax.tree.map(_cast_like, inner, carry.guard.inner_state)
        new_model = _with_params(model, optax.apply_updates(params, updates))
        among = [
            *finite.suspects("gradient", gradient),
            *finite.suspects("loss", loss),
            *finite.changed_suspects("state", new_state, state),
            *finite.changed_suspects("opt_state", inner, carry.guard.inner_state),
            *finite.changed_suspects("model", new_model, model),
        ]
        if self.in_place:  # the old arrays are finite, and reading them here would keep them alive
            among = [suspect._replace(before=None) if suspect.value.ndim else suspect for suspect in among]
        good, bad_leaf = finite.first_bad(among)  # of values that are equal on all devices
        new = Carry(partition(new_model), partition(new_state), carry.guard._replace(inner_state=inner), carry.key)
        new = new if self.in_place else finite.keep_if(good, new, carry)
        return new._replace(guard=guard.counted(new.guard, good, bad_leaf)), Record(loss, metrics, ~good)

    def _loss_and_gradient(self, params: Any, model: Any, state: Any, batch: Any, key: Array) -> tuple:
        """The loss, its gradient, the metrics and the new state, each over all devices."""

        form = f"loss_fn(model, {'state, ' * self.has_state}batch, key)"

        def own_loss(params: Any) -> tuple[Array, Any]:
            # New containers, so that a loss that assigns to them leaves the old values to compare with.
            own_model, own_state = _with_params(model, params), jax.tree.map(_own_leaf, state)
            with nesting.outermost(self.loss_fn, "fit"):
                found = call_user_function(
                    "loss_fn", form, self.loss_fn, own_model, *[own_state] * self.has_state, batch, key
                )
            _warn_if_changed(own_model, _with_params(model, params))
            loss, metrics, new_state = self._parts(found, state)
            return loss / self.mesh.size, (loss, metrics, partition(new_state))

        gradient, (loss, metrics, new_state) = jax.grad(own_loss, has_aux=True)(params)
        # JAX's gradient of a complex parameter is the conjugate of the direction of steepest ascent.
        gradient = _sum(jax.tree.map(jnp.conj, gradient))
        loss, metrics = _mean((loss, metrics))
        return loss, gradient, metrics, jax.tree.map(_in_step, new_state, partition(state)).combine()

    def _parts(self, found: Any, state: Any) -> tuple[Array, Any, Any]:
        form = "(loss, metrics)" if self.has_aux else "loss"
        form = f"({form}, new_state)" if self.has_state else form
        found, new_state = _pair(found, form) if self.has_state else (found, None)
        loss, metrics = _pair(found, form) if self.has_aux else (found, None)
        if not is_array(loss) or loss.shape or not jnp.issubdtype(loss.dtype, jnp.floating):
            hint = " Set has_aux=True to return metrics too." if isinstance(loss, tuple) and not self.has_aux else ""
            raise TypeError(f"`loss_fn` must return {form}, where loss is a real scalar, not {_describe(loss)}.{hint}")
        return loss, _as_metrics(metrics), _as_state(new_state, state)


def _own_leaf(leaf: Any) -> Any:
    """A key in the state differs between devices. The first keeps it as it is, since its value is handed on."""
    return jnp.where(lax.axis_index(AXIS) == 0, leaf, own_stream(leaf, AXIS)) if is_key(leaf) else leaf


def _warn_if_changed(model: Any, given: Any) -> None:
    """Flax's nnx layers keep statistics and random counters in their attributes, where `fit` would lose them."""
    before = dict(jax.tree.leaves_with_path(given))
    for path, leaf in jax.tree.leaves_with_path(model):
        in_object = any(isinstance(part, jax.tree_util.GetAttrKey) for part in path)
        if in_object and is_array(leaf) and before.get(path, leaf) is not leaf:
            warn(
                f"`loss_fn` changed `model{jax.tree_util.keystr(path)}` in place, and every step loses that change. "
                "Pass batch statistics and random streams as `state`: see nnx.split(model, nnx.Param, ...)."
            )
            break


def _sum(tree: Any, divisor: int = 1) -> Any:
    """Over the devices. Half precision is widened for it, so that the result does not depend on their number."""
    wide = jax.tree.map(lambda x: x.astype(np.float32) if x.dtype.itemsize < 4 else x, tree)
    return jax.tree.map(lambda total, x: (total / divisor).astype(x.dtype), lax.psum(wide, AXIS), tree)


def _mean(tree: Any) -> Any:
    return _sum(tree, lax.axis_size(AXIS))


def _in_step(new: Array, old: Array) -> Array:
    """The devices' mean of a leaf of the state, or the first device's value if it is not floating."""
    if new is old:
        return old
    if is_key(new):
        return jax.random.wrap_key_data(
            lax.all_gather(jax.random.key_data(new), AXIS)[0], impl=jax.random.key_impl(new)
        )
    return _mean(new) if is_inexact(new) else lax.all_gather(new, AXIS)[0]


def _objective(evaluate: Callable[[Any], tuple]) -> Callable[[Any], Array]:
    """The whole batch's loss, for line searches. Plain `grad` of it would give each device another gradient."""

    @jax.custom_jvp
    def objective(params: Any) -> Array:
        return evaluate(params)[0]

    @objective.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        loss, gradient, *_ = evaluate(*primals)
        return loss, jnp.real(optax.tree_utils.tree_vdot(gradient, *tangents)).astype(loss.dtype)

    return objective


def _cast_like(new: Any, old: Array) -> Array:
    return new if new is old or is_key(old) else jnp.asarray(new, old.dtype)


def _describe(value: Any) -> str:
    return f"{value.dtype} of shape {value.shape}" if is_array(value) else f"a {type(value).__name__}"


def _pair(found: Any, form: str) -> tuple[Any, Any]:
    if not isinstance(found, tuple | list) or len(found) != 2:
        raise TypeError(f"`loss_fn` must return {form}, but gave {_describe(found)} where a pair belongs.")
    return found[0], found[1]


def _as_metrics(metrics: Any) -> Any:
    metrics = numbers_as_arrays(metrics, (int, float))
    for name, leaf in named_leaves("metrics", metrics):
        if not is_array(leaf) or is_key(leaf):
            raise TypeError(f"`loss_fn` returned `{name}`, which is not a number or an array of them.")
    return jax.tree.map(lambda x: x if is_inexact(x) else jnp.asarray(x, float), metrics)


def _as_state(new: Any, old: Any) -> Any:
    """`new` in the types of `old`, since a loop's types cannot change."""
    after, before = partition(numbers_as_arrays(new, (int, float, complex))), partition(old)
    if after.static != before.static:
        raise TypeError(
            f"`loss_fn` returned a new state unlike `state`: {jax.tree.structure(new)}, not {jax.tree.structure(old)}."
        )
    for name, x, was in zip(before.names("state"), after.leaves, before.leaves, strict=True):
        if x.shape != was.shape or (is_inexact(x) and not is_inexact(was)):
            raise TypeError(f"`{name}` starts as {_describe(was)}, but `loss_fn` made it {_describe(x)}. Start it so.")
    return jax.tree.map(_cast_like, after, before).combine()
