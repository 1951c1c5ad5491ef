"""`Parallel`: one function on every device's share of a batch."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from densor._common.arguments import as_array, check_callable
from densor._common.errors import ParallelError, warn
from densor._common.jax_compat import is_traced, is_tracing
from densor._common.pytrees import Partitioned, is_array, is_key, named_leaves, numbers_as_arrays, partition, subtrees
from densor._common.raising import Collector, Failure
from densor.train import nesting
from densor.train.devices import (
    first_of_any_process,
    make_mesh,
    mesh_in_use,
    own_settings,
    own_stream,
    place,
    replicated_on,
    split_along,
)
from densor.train.pacing import settled
from densor.train.shares import Split, check_shares

Axes = tuple[int | None, ...]

_REDUCTIONS: dict[str, Callable[[Array], Array]] = {
    "concat": lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]),
    "mean": lambda x: jnp.mean(x, 0),
    "sum": lambda x: jnp.sum(x, 0),
    "first": lambda x: x[0],
}
_REPLICATE = "To give every device the whole of it, pass it by position with None in `in_axes`."


class Parallel:
    """Call `fn` on each device's share of its arguments, as `vmap` with that `axis_name` would, then reduce.

    Args:
        fn: Any function of pytrees. It may use collectives over `axis_name`. `grad` inside it gives the gradient of
            that device's share.
        in_axes: As for `vmap`: the axis to split, or None to replicate, for all arguments or for each. Keyword
            arguments are split along axis 0. A replicated typed key is folded with the device's index.
        reduce: "concat", "mean", "sum", "first" (for what is equal on all devices), or a function of the results
            stacked along a new first axis. A tuple or dict of these treats each result in its own way.
        devices: A list of devices, or a number of them. All by default.
        axis_name: The name for collectives.

    >>> loss = Parallel(lambda w, x: jnp.mean(w * x), in_axes=(None, 0), reduce="mean", devices=1)
    >>> float(jax.grad(loss)(1.0, jnp.arange(1.0, 5.0)))
    2.5
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        in_axes: Any = 0,
        reduce: Any = "concat",
        devices: Sequence[Any] | int | None = None,
        axis_name: Hashable = "batch",
    ):
        check_callable("fn", fn)
        _check_options(in_axes, reduce)
        self.fn, self.reduce, self.axis_name = fn, reduce, axis_name
        self.in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        self._use_devices(devices)

    def _use_devices(self, devices: Sequence[Any] | int | None) -> None:
        self._mesh = make_mesh(devices, self.axis_name)
        self._compiled = jax.jit(self._run, static_argnums=1)
        self._collector = Collector(keep="first")

    def __getstate__(self) -> dict[str, Any]:
        """Devices and compiled code cannot be pickled, so the devices are named by their platform and ids."""
        state = {name: value for name, value in vars(self).items() if name not in ("_mesh", "_compiled", "_collector")}
        return {**state, "_devices": (self.devices[0].platform, [device.id for device in self.devices])}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        platform, ids = vars(self).pop("_devices")
        available = {device.id: device for device in jax.devices(platform)}
        if not available.keys() >= set(ids):
            raise ParallelError(
                f"This Parallel was pickled with the {platform} devices {ids}, but JAX has {list(available)} here. "
                "Pickle its `fn` instead, and make a new Parallel from that."
            )
        self._use_devices([available[n] for n in ids])

    @property
    def devices(self) -> list[Any]:
        """Those that share the work, in the order of their shares."""
        return list(self._mesh.devices.flat)

    def __repr__(self) -> str:
        options = f"in_axes={self.in_axes!r}, reduce={self.reduce!r}, devices={self._mesh.size}"
        return f"Parallel({nesting.name_of(self.fn)}, {options})"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        nesting.refuse_if_nested(self.fn, "Parallel")
        users_mesh = mesh_in_use((args, kwargs))
        with own_settings():
            results = self._call(*numbers_as_arrays((args, kwargs)))
            if users_mesh is not None:  # JAX would refuse to combine arrays on our mesh with the user's.
                results = jax.tree.map(lambda x: replicated_on(users_mesh, x), results)
        return results.combine()

    def _call(self, args: tuple, kwargs: dict) -> Partitioned:
        leaves, structure = jax.tree.flatten((args, kwargs))
        names, axes = self._names(args, kwargs), self._axis_of_each_leaf(args, kwargs)
        leaves = list(map(_converted, names, leaves, axes))
        named = zip(names, leaves, axes, strict=True)
        check_shares([Split(name, x, axis) for name, x, axis in named if axis is not None], self._mesh.size, _REPLICATE)
        axes = tuple(axis and axis % x.ndim for x, axis in zip(leaves, axes, strict=True) if is_array(x))
        packed = partition(jax.tree.unflatten(structure, leaves))
        packed = Partitioned(list(map(self._on_mesh, packed.leaves, axes)), packed.static)
        self._compiled.trace(packed, axes)  # Threads take turns below, but `fn` itself need not wait for its turn.
        with self._collector.collecting() as failures:
            results = self._compiled(packed, axes)
            results = jax.tree.map(lambda x: settled(x, self._mesh, self._collector.has_checks), results)
        if self._collector.has_checks and not is_tracing():
            self._report(list(failures.values()))
        return results

    def _report(self, failures: list[Failure]) -> None:
        """Give the warnings of a call, and raise its first error. Every process raises, or none does."""
        first_error = next((failure.error for failure in failures if failure.fatal), None)
        first_error = first_of_any_process(self._mesh, first_error)
        for failure in failures:
            if not failure.fatal:
                warn(str(failure.error))
        if first_error is not None:
            raise first_error

    def _axis_of_each_leaf(self, args: tuple, kwargs: dict) -> Axes:
        if isinstance(self.in_axes, tuple) and len(self.in_axes) != len(args):
            raise ValueError(
                f"`in_axes` has {len(self.in_axes)} entries, but {len(args)} arguments were passed by position."
            )
        axes, structure = jax.tree.flatten((self.in_axes, 0), is_leaf=lambda x: x is None)
        try:
            parts = subtrees(structure, (args, kwargs))
        except ValueError:
            raise ValueError(
                f"`in_axes` is {self.in_axes!r}, which is no prefix of the arguments' tree, {jax.tree.structure(args)}."
            ) from None
        return tuple(axis for axis, part in zip(axes, parts, strict=True) for _ in jax.tree.leaves(part))

    @functools.cached_property
    def _parameters(self) -> list[str]:
        try:
            parameters = inspect.signature(self.fn).parameters.values()
        except ValueError:
            return []
        return [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]

    def _names(self, args: tuple, kwargs: dict) -> list[str]:
        roots = [*self._parameters, *(f"args[{n}]" for n in range(len(self._parameters), len(args)))]
        trees = [*zip(roots, args, strict=False), *sorted(kwargs.items())]
        return [name for root, tree in trees for name, _ in named_leaves(root, tree)]

    def _on_mesh(self, leaf: Any, axis: int | None) -> Any:
        if is_traced(leaf) and jax.typeof(leaf).sharding.mesh.explicit_axes:  # Its type names another mesh.
            leaf = jax.device_put(leaf, split_along(self._mesh, None))
        # Under `vmap` a traced array has other axes than it seems to, so `jit` is left to split it.
        return settled(leaf, self._mesh) if is_traced(leaf) else place(leaf, split_along(self._mesh, axis))

    def _run(self, arguments: Partitioned, axes: Axes) -> Partitioned:
        def on_device(*leaves: Array) -> Partitioned:
            own = [
                own_stream(x, self.axis_name) if axis is None and is_key(x) else x
                for x, axis in zip(leaves, axes, strict=True)
            ]
            args, kwargs = arguments.static.fill(own)
            with nesting.outermost(self.fn, "Parallel"):
                results = self.fn(*args, **kwargs)
            return jax.tree.map(
                lambda x: jnp.asarray(x)[None], partition(numbers_as_arrays(results, (int, float, complex)))
            )

        # Without the check of varying axes, nothing is summed behind the user's back, and loops need no casts.
        stacked = jax.shard_map(
            on_device,
            mesh=self._mesh,
            in_specs=tuple(split_along(self._mesh, axis).spec for axis in axes),
            out_specs=PartitionSpec(self.axis_name),
            check_vma=False,
        )(*arguments.leaves)
        results = partition(_reduced(self.reduce, stacked.combine()))
        if self._mesh.is_multi_process:  # so that every process can read all of them
            results = lax.with_sharding_constraint(results, split_along(self._mesh, None))
        return results


def _converted(name: str, leaf: Any, axis: int | None) -> Any:
    """A DataFrame or the like becomes an array if it is to be split. If it is replicated, `fn` gets it as it is."""
    return as_array(name, leaf) if axis is not None and hasattr(leaf, "__array__") else leaf


def _check_options(in_axes: Any, reduce: Any) -> None:
    if not all(type(axis) is int for axis in jax.tree.leaves(in_axes)) or isinstance(in_axes, dict):
        raise TypeError(f"`in_axes` must be an int, None, or a tuple with an entry for each argument, not {in_axes!r}.")
    for rule in jax.tree.leaves(reduce, is_leaf=lambda x: x is None or callable(x)):
        if not callable(rule) and rule not in _REDUCTIONS:
            raise ValueError(f"`reduce` must be a function or one of {tuple(_REDUCTIONS)}, not {rule!r}.")


def _reduced(reduce: Any, stacked: Any) -> Any:
    rules, structure = jax.tree.flatten_with_path(reduce, is_leaf=callable)
    try:
        parts = subtrees(structure, stacked)
    except ValueError:
        raise ValueError(
            f"`reduce` is {reduce!r}, which is no prefix of the results' tree, {jax.tree.structure(stacked)}."
        ) from None
    names = ["result" + jax.tree_util.keystr(path) for path, _ in rules]
    triples = zip(rules, names, parts, strict=True)
    return jax.tree.unflatten(structure, [_apply(x, name, part) for (_, x), name, part in triples])


def _apply(rule: Any, root: str, stacked: Any) -> Any:
    if callable(rule):
        return rule(stacked)
    for name, leaf in named_leaves(root, stacked):
        if rule == "concat" and is_array(leaf) and leaf.ndim == 1:
            raise ParallelError(
                f'`{name}` is a scalar, where reduce="concat" expects a batch. Use reduce="mean" or "sum", or '
                "reduce=lambda x: x for one value from each device."
            )
    return jax.tree.map(lambda x: _REDUCTIONS[rule](x) if is_array(x) else x, stacked)
