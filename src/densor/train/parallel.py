"""`Parallel`, which runs one function on every device's shard of a batch, and the check that such calls do not nest.

`Parallel` is `shard_map` under `jit`, made to behave like `vmap`. It turns off `check_vma`, the option with which
`shard_map` tracks which values vary between devices. With that option, a gradient with respect to a replicated value,
taken inside the function, would be summed over the devices, which `vmap` does not do. The user would also have to mark
a loop's initial carry as varying between devices.

Each `Parallel` owns a `raising.Collector`, to which the host callbacks in its compiled code report failures. So a
failure on a device, such as that of an ODE solve, reaches only the call that caused it.
"""

import contextlib
import functools
import inspect
import itertools
import linecache
import os
import sys
import threading
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FrameType
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from densor._common.arguments import as_array, check_callable
from densor._common.errors import ParallelError, warn
from densor._common.jax_compat import is_traced, is_tracing
from densor._common.pytrees import (
    Partitioned,
    PyTree,
    is_array,
    is_key,
    named_leaves,
    numbers_as_arrays,
    partition,
    subtrees,
)
from densor._common.raising import Collector, Failure
from densor.train import sharding
from densor.train.collectives import fold_in_device_index
from densor.train.multihost import error_of_any_process

Axes = tuple[int | None, ...]  # For each leaf, the axis to split, or None to replicate the leaf.

# Each reduction gets the devices' results stacked along a new first axis.
_REDUCTIONS: dict[str, Callable[[Array], Array]] = {
    "concat": lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]),
    "mean": lambda x: jnp.mean(x, 0),
    "sum": lambda x: jnp.sum(x, 0),
    "first": lambda x: x[0],
}
_REPLICATE_ADVICE = "To give every device the whole of it, pass it by position with None in `in_axes`."


class Parallel:
    """Call `fn` on each device's shard of its arguments, and reduce the results.

    A shard is an equal slice along the axis that `in_axes` gives. `fn` behaves as it would under `vmap` over the shards
    with the same `axis_name`.

    Args:
        fn: Any function of pytrees. It may use collectives over `axis_name`. `grad` inside it gives the gradient of
            that device's shard.
        in_axes: As for `vmap`: the axis to split, or None to replicate, for all arguments or for each. Keyword
            arguments are split along axis 0. The device's index is folded into a replicated typed key.
        reduce: "concat", "mean", "sum", "first" (for what is equal on all devices), or a function of the results
            stacked along a new first axis. A tuple or dict of these gives each result its own rule.
        devices: A list of devices, or a number of them. All by default.
        axis_name: The name for collectives.

    >>> loss = Parallel(lambda w, x: jnp.mean(w * x), in_axes=(None, 0), reduce="mean", devices=1)
    >>> float(jax.grad(loss)(1.0, jnp.arange(1.0, 5.0)))
    2.5
    """

    def __init__(
        self,
        fn: Callable[..., PyTree],
        *,
        in_axes: PyTree = 0,
        reduce: PyTree = "concat",
        devices: Sequence[jax.Device] | int | None = None,
        axis_name: Hashable = "batch",
    ):
        check_callable("fn", fn)
        _check_options(in_axes, reduce)
        self.fn = fn
        self.reduce = reduce
        self.axis_name = axis_name
        self.in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        self._use_devices(devices)

    def _use_devices(self, devices: Sequence[jax.Device] | int | None) -> None:
        self._mesh = sharding.make_mesh(devices, self.axis_name)
        self._compiled = jax.jit(self._run, static_argnums=1)
        self._collector = Collector(keep="first")

    def __getstate__(self) -> dict[str, object]:
        """Return what to pickle. Compiled code is left out, and the devices are replaced by their platform and ids."""
        state = {name: value for name, value in vars(self).items() if name not in ("_mesh", "_compiled", "_collector")}
        return {**state, "_devices": (self.devices[0].platform, [device.id for device in self.devices])}

    def __setstate__(self, state: dict[str, object]) -> None:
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
    def devices(self) -> list[jax.Device]:
        """The devices that do the work, in the order of their shards."""
        return list(self._mesh.devices.flat)

    def __repr__(self) -> str:
        options = f"in_axes={self.in_axes!r}, reduce={self.reduce!r}, devices={self._mesh.size}"
        return f"Parallel({_name_of(self.fn)}, {options})"

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        check_not_nested(self.fn, "Parallel")
        users_mesh = sharding.mesh_in_use((args, kwargs))
        with sharding.internal_settings():
            results = self._call(*numbers_as_arrays((args, kwargs)))
            if users_mesh is not None:  # JAX would refuse to combine results on `self._mesh` with the user's arrays.
                results = jax.tree.map(lambda x: sharding.replicated_on(users_mesh, x), results)
        return results.combine()

    def _call(self, args: tuple, kwargs: dict) -> Partitioned:
        """Check the arguments, put them on the mesh, run the compiled function, and report its failures."""
        leaves, structure = jax.tree.flatten((args, kwargs))
        names, axes = self._name_of_each_leaf(args, kwargs), self._axis_of_each_leaf(args, kwargs)
        leaves = list(map(_as_array_if_split, names, leaves, axes))
        named = zip(names, leaves, axes, strict=True)
        to_split = [sharding.BatchLeaf(name, x, axis) for name, x, axis in named if axis is not None]
        sharding.check_splittable(to_split, self._mesh.size, _REPLICATE_ADVICE)
        # From here on, only the arrays count as leaves, and their axes are not negative.
        arrays = [(x, axis) for x, axis in zip(leaves, axes, strict=True) if is_array(x)]
        axes = tuple(None if axis is None else axis % x.ndim for x, axis in arrays)
        packed = partition(jax.tree.unflatten(structure, leaves))
        packed = Partitioned(list(map(self._on_mesh, packed.leaves, axes)), packed.static)
        # `collecting` holds a lock, which makes calls from several threads take turns. Trace first, so that the Python
        # code of `fn` does not run under that lock. JAX caches the trace for the call below.
        self._compiled.trace(packed, axes)
        with self._collector.collecting() as failures:
            results = self._compiled(packed, axes)
            # If `fn` holds a `raise_if` or a `warn_if`, the devices must finish while failures are being collected.
            has_checks = self._collector.has_checks
            results = jax.tree.map(lambda x: sharding.place_and_wait(x, self._mesh, always_wait=has_checks), results)
        if self._collector.has_checks and not is_tracing():
            self._report(list(failures.values()))
        return results

    def _report(self, failures: list[Failure]) -> None:
        """Give the warnings of a call, and raise its first error. Every process raises, or none does."""
        first_error = next((failure.error for failure in failures if failure.fatal), None)
        first_error = error_of_any_process(self._mesh, first_error)
        for failure in failures:
            if not failure.fatal:
                warn(str(failure.error))
        if first_error is not None:
            raise first_error

    def _axis_of_each_leaf(self, args: tuple, kwargs: dict) -> Axes:
        """Expand `in_axes`, which is a prefix of the arguments' tree, into one entry for each leaf."""
        if isinstance(self.in_axes, tuple) and len(self.in_axes) != len(args):
            raise ValueError(
                f"`in_axes` has {len(self.in_axes)} entries, but {len(args)} arguments were passed by position."
            )
        axes, structure = jax.tree.flatten((self.in_axes, 0), is_leaf=lambda x: x is None)  # The 0 is for `kwargs`.
        try:
            parts = subtrees(structure, (args, kwargs))
        except ValueError:
            raise ValueError(
                f"`in_axes` is {self.in_axes!r}, which is no prefix of the arguments' tree, {jax.tree.structure(args)}."
            ) from None
        return tuple(axis for axis, part in zip(axes, parts, strict=True) for _ in jax.tree.leaves(part))

    @functools.cached_property
    def _parameters(self) -> list[str]:
        """The names of the positional parameters of `fn`, or none if it has no signature."""
        try:
            parameters = inspect.signature(self.fn).parameters.values()
        except ValueError:
            return []
        return [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]

    def _name_of_each_leaf(self, args: tuple, kwargs: dict) -> list[str]:
        """Return a name for error messages, such as `batch['x']`, for each leaf of the arguments."""
        roots = [*self._parameters, *(f"args[{n}]" for n in range(len(self._parameters), len(args)))]
        trees = [*zip(roots, args, strict=False), *sorted(kwargs.items())]
        return [name for root, tree in trees for name, _ in named_leaves(root, tree)]

    def _on_mesh(self, leaf: Array, axis: int | None) -> Array:
        """Put one array of the arguments on the mesh, split along `axis` or replicated."""
        if not is_traced(leaf):
            return sharding.place(leaf, self._mesh, axis)
        # If the user's mesh has explicit axes, that mesh is part of the tracer's type. Move the tracer to `self._mesh`.
        if jax.typeof(leaf).sharding.mesh.explicit_axes:
            leaf = jax.device_put(leaf, sharding.sharding_along(self._mesh, None))
        # Under `vmap` the array behind a tracer has an extra axis, so `axis` may not be the one to split. The array is
        # therefore not split here, and the compiled function splits it.
        return sharding.place_and_wait(leaf, self._mesh)

    def _run(self, arguments: Partitioned, axes: Axes) -> Partitioned:
        """Map `fn` over the devices and reduce its results. This is the function that is compiled."""

        def on_device(*leaves: Array) -> Partitioned:
            local_leaves = [
                fold_in_device_index(x, self.axis_name) if axis is None and is_key(x) else x
                for x, axis in zip(leaves, axes, strict=True)
            ]
            args, kwargs = arguments.static.fill(local_leaves)
            with parallel_region(self.fn, "Parallel"):
                results = self.fn(*args, **kwargs)
            results = partition(numbers_as_arrays(results, (int, float, complex)))
            return jax.tree.map(lambda x: jnp.asarray(x)[None], results)

        stacked = jax.shard_map(
            on_device,
            mesh=self._mesh,
            in_specs=tuple(sharding.sharding_along(self._mesh, axis).spec for axis in axes),
            out_specs=PartitionSpec(self.axis_name),
            check_vma=False,
        )(*arguments.leaves)
        results = partition(_reduce(self.reduce, stacked.combine()))
        if self._mesh.is_multi_process:  # Replicate the results, so that every process can read all of them.
            results = lax.with_sharding_constraint(results, sharding.sharding_along(self._mesh, None))
        return results


def _as_array_if_split(name: str, leaf: PyTree, axis: int | None) -> PyTree:
    """Convert a DataFrame or the like to an array if it is to be split. A replicated one reaches `fn` unchanged."""
    return as_array(name, leaf) if axis is not None and hasattr(leaf, "__array__") else leaf


def _check_options(in_axes: PyTree, reduce: PyTree) -> None:
    if not all(type(axis) is int for axis in jax.tree.leaves(in_axes)) or isinstance(in_axes, dict):
        raise TypeError(f"`in_axes` must be an int, None, or a tuple with an entry for each argument, not {in_axes!r}.")
    for rule in jax.tree.leaves(reduce, is_leaf=lambda x: x is None or callable(x)):
        if not callable(rule) and rule not in _REDUCTIONS:
            raise ValueError(f"`reduce` must be a function or one of {tuple(_REDUCTIONS)}, not {rule!r}.")


def _reduce(reduce: PyTree, stacked: PyTree) -> PyTree:
    """Apply each rule in `reduce`, which is a prefix of the results' tree, to its part of the stacked results."""
    rules, structure = jax.tree.flatten_with_path(reduce, is_leaf=callable)
    try:
        parts = subtrees(structure, stacked)
    except ValueError:
        raise ValueError(
            f"`reduce` is {reduce!r}, which is no prefix of the results' tree, {jax.tree.structure(stacked)}."
        ) from None
    pairs = zip(rules, parts, strict=True)
    reduced = [_apply_rule(rule, "result" + jax.tree_util.keystr(path), part) for (path, rule), part in pairs]
    return jax.tree.unflatten(structure, reduced)


def _apply_rule(rule: str | Callable[[PyTree], PyTree], root: str, stacked: PyTree) -> PyTree:
    if callable(rule):
        return rule(stacked)
    for name, leaf in named_leaves(root, stacked):
        if rule == "concat" and is_array(leaf) and leaf.ndim == 1:
            raise ParallelError(
                f'`{name}` is a scalar, where reduce="concat" expects a batch. Use reduce="mean" or "sum", or '
                "reduce=lambda x: x for one value from each device."
            )
    return jax.tree.map(lambda x: _REDUCTIONS[rule](x) if is_array(x) else x, stacked)


class _Region(NamedTuple):
    """The parallel call that is being traced: the user's `function`, and the `api`, which is "Parallel" or "fit".

    `frame` is the stack frame that called `function`.
    """

    function: Callable[..., PyTree]
    api: str
    frame: FrameType


# Each thread has its own region, so that calls from two threads are not mistaken for one inside the other.
_thread = threading.local()

# An error about nesting shows the chain of the user's functions that led to the inner call. The chain leaves out the
# stack frames of these packages, except for those of JAX's transformations. `_TRANSFORMATIONS` maps the function name
# in such a frame to the public name that is shown.
_LIBRARIES = ("contextlib", "densor", "equinox", "flax", "functools", "haiku", "jax", "optax")
_TRANSFORMATIONS = {"grad_f": "grad", "value_and_grad_f": "grad", "vmap_f": "vmap", "jvp": "jvp", "vjp": "vjp"}
_MAX_CHAIN_LENGTH = 8  # A longer chain would be hard to read in a message.


@contextlib.contextmanager
def parallel_region(function: Callable[..., PyTree], api: str) -> Iterator[None]:
    """Mark the block in which `api` traces `function`, so that `check_not_nested` can name both."""
    _thread.region = _Region(function, api, sys._getframe(2))  # Frame 2 holds the `with` statement.
    try:
        yield
    finally:
        _thread.region = None


def check_not_nested(function: Callable[..., PyTree], api: str) -> None:
    """Raise `ParallelError` if `api` is called on `function` inside `Parallel`, `fit`, `shard_map` or `pmap`."""
    outer = getattr(_thread, "region", None)
    if outer is None and not jax.sharding.get_abstract_mesh().manual_axes:
        return
    name = _name_of(function)
    if outer is None:
        what = f"{api}({name}) was called inside shard_map or pmap"
    elif outer.function == function:
        what = f"The parallel function `{name}` calls itself"
    else:
        what = f"{api}({name}) was called inside {outer.api}({_name_of(outer.function)})"
    frames = _frames_since(outer.frame if outer else None)
    chain = f"Calls: {_call_chain(frames)} -> {api}({name})\n" if outer else ""
    raise ParallelError(
        f"{what}, where each device already works on its own shard.\n{chain}{_call_site(frames)}"
        "Call the plain function there (a Parallel has it as `.fn`), and keep only the outermost call parallel."
    )


def _name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def _frames_since(stop: FrameType | None) -> list[FrameType]:
    """Return the stack frames that were entered after `stop`, or all frames if it is None, outermost first."""
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return list(itertools.takewhile(lambda frame: frame is not stop, stack))[::-1]


def _is_user_frame(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES


def _call_chain(frames: list[FrameType]) -> str:
    """Return a chain such as `loss -> grad -> helper`. The middle of a long chain is left out."""
    links: list[str] = []
    for frame in frames:
        name = frame.f_code.co_name
        if _is_user_frame(frame):
            links.append(name)
        # One transformation may call others, as `grad` calls `vjp`, so only the first of a series is shown.
        elif name in _TRANSFORMATIONS and not (links and links[-1] in _TRANSFORMATIONS.values()):
            links.append(_TRANSFORMATIONS[name])
    if len(links) > _MAX_CHAIN_LENGTH:
        links = [*links[: _MAX_CHAIN_LENGTH // 2], "...", *links[-_MAX_CHAIN_LENGTH // 2 :]]
    return " -> ".join(links)


def _call_site(frames: list[FrameType]) -> str:
    """Return a line that gives the place and the source text of the innermost of the user's frames, if there is one."""
    frame = next(filter(_is_user_frame, reversed(frames)), None)
    if frame is None:
        return ""
    file, line = frame.f_code.co_filename, frame.f_lineno
    text = linecache.getline(file, line).strip()
    return f"The inner call is at {os.path.basename(file)}:{line}" + (f": {text}\n" if text else ".\n")
