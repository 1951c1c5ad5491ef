"""Reporting a failure from code that may be compiled, with `raise_if` and `warn_if`. A call of either is a "check".

On concrete values a check raises or warns at once. In compiled code it becomes a `cond` whose failing branch calls back
to Python with the *evidence*, the arrays that the message needs. So a run with no failure never leaves the device.

On several devices there is one rule: the devices raise all together or not at all. If only some of them raised, the
others would wait in their next collective until XLA ended the process. What a failed `raise_if` does therefore depends
on where it is in the program, which is known only when the whole program is lowered:

- Under automatic or explicit sharding, every device follows the same control flow, and every device raises.
- In a `shard_map`, the devices first agree on whether any has failed. They then gather the evidence of the first device
  that failed, and all raise the same error.
- In a `shard_map`, under control flow that may differ between devices, agreeing could hang even a program with no
  failure, because it takes a collective that some devices may never reach. Instead, the failing device's results become
  NaN, and a warning gives the error. The same is done where agreeing could deadlock the CPU runtime of an older JAX.
- In `train.Parallel` and `train.fit`, whose meshes have the axis `DEFERRING`, the results become NaN and the program
  runs to its end. The error goes to the `Collector` of the call that ran the program. If no collector is active, as
  under an outer `jit` or in a backward pass, a warning gives the error.
"""

import atexit
import contextlib
import contextvars
import dataclasses
import functools
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import multihost_utils
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import batching, mlir
from jax.sharding import AbstractMesh, PartitionSpec
from jax.tree_util import PyTreeDef

from densor._common import jax_compat
from densor._common.errors import DensorWarning, warn

Tree = TypeVar("Tree")

DEFERRING = "densor_deferring"  # The name of a mesh axis of size 1, which marks the meshes of `Parallel` and `fit`.


def raise_if(
    failed: Array, results: Tree, error: Callable[..., Exception], evidence: object, *context: Hashable
) -> Tree:
    """Raise `error(evidence, *context)` if `failed` is true. Under `vmap`, raise if it is true anywhere in the batch.

    `evidence` is a pytree of the arrays that the error message needs. The function `error` gets them as NumPy arrays,
    with a leading axis for each `vmap`. `context` holds static values. `results` is a pytree of the arrays that the
    caller has computed, and is returned in a form that depends on the check. The caller must use that return value, or
    XLA would remove the check as dead code. If the check fails where raising is not safe (see the top of this file),
    the floating-point leaves of the return value are NaN instead.
    """
    return _checked(True, failed, results, error, evidence, context)


def warn_if(
    failed: Array, results: Tree, error: Callable[..., Exception], evidence: object, *context: Hashable
) -> Tree:
    """Act as `raise_if` does, but issue the error's message as a `DensorWarning`, and leave `results` unchanged."""
    return _checked(False, failed, results, error, evidence, context)


_throw_is_forced = contextvars.ContextVar("throw_is_forced", default=False)


@contextlib.contextmanager
def forced_throw() -> Iterator[None]:
    """Make the ODE solves that this thread traces raise on failure, even those that were given `throw=False`.

    A failed solve with `throw=False` gives NaN and no message. When a user's function returns NaN, as a log-density
    may at the initial point of `mcmc.sample`, the caller can run it again in this context to get the solve's own
    explanation. This setting is read while tracing, so the second run must not reuse an earlier trace (see
    `jaxprs.fresh_traces`).
    """
    token = _throw_is_forced.set(True)
    try:
        yield
    finally:
        _throw_is_forced.reset(token)


def is_throw_forced() -> bool:
    return _throw_is_forced.get()


class Failure(NamedTuple):
    """The error of a failed check. `fatal` is true if the check was a `raise_if`, and false for a `warn_if`."""

    error: Exception
    fatal: bool


class Collector:
    """A mailbox for the failures of one compiled function whose mesh has the axis `DEFERRING`.

    Make every call of that function inside `collecting`. The first call then lowers the function while this collector
    is current, so the host callbacks of the function's checks report to this collector and to no other.

    Args:
        keep: Which failure to keep if one check fails several times in a call. The first is often the cause of the
            later ones.

    Attributes:
        has_checks: Whether the function contains a check. If so, the caller must call `block_until_ready` on the
            results before it leaves `collecting`, or a late failure would miss the collector.
    """

    def __init__(self, keep: Literal["first", "latest"]) -> None:
        self._keep = keep
        self.has_checks = False
        self._one_call = threading.RLock()
        self._failures: dict[Hashable, Failure] | None = None

    @contextlib.contextmanager
    def collecting(self) -> Iterator[dict[Hashable, Failure]]:
        """Yield a dict that gets one failure of each check, in the order in which the checks first failed.

        Checks that have the same error function, context and structure of evidence count as one.

        A callback cannot tell which call it belongs to, so calls from several threads take turns.
        """
        with self._one_call:
            self._failures = {}
            token = _current_collector.set(self)
            try:
                yield self._failures
            finally:
                _current_collector.reset(token)
                self._failures = None

    def _accept(self, check: Hashable, failure: Failure) -> bool:
        """Keep `failure` if a call is collecting, and return whether one was."""
        failures = self._failures
        if failures is not None and (self._keep == "latest" or check not in failures):
            failures[check] = failure
        return failures is not None


_current_collector: contextvars.ContextVar[Collector | None] = contextvars.ContextVar("collector", default=None)


@dataclasses.dataclass(frozen=True)
class _Check:
    """The static part of one call of `raise_if` or `warn_if`."""

    fatal: bool
    structure: PyTreeDef
    error: Callable[..., Exception]
    context: tuple[Hashable, ...]

    def explain(self, leaves: Sequence[np.ndarray]) -> Exception:
        return self.error(jax.tree.unflatten(self.structure, leaves), *self.context)


# The operands of this primitive are `failed` and the leaves of the evidence, batched along leading axes. Its result is
# true if the check passed.
_check_p = Primitive("check")


def _checked(
    fatal: bool, failed: Array, results: Tree, error: Callable[..., Exception], evidence: object, context: tuple
) -> Tree:
    """Bind the check, and return `results` in a form that depends on it."""
    leaves, structure = jax.tree.flatten(lax.stop_gradient(evidence))
    passed = _check_p.bind(
        *jax_compat.unify_sharding([failed, *leaves]), check=_Check(fatal, structure, error, context)
    )
    if not jax_compat.is_traced(passed):
        return results

    def if_failed(x: Array) -> Array | float:
        # Without the barrier, XLA would simplify `where(passed, x, x)` to `x`, and then remove the unused check.
        return np.nan if fatal and jnp.issubdtype(jnp.result_type(x), jnp.inexact) else lax.optimization_barrier(x)

    return jax.tree.map(lambda x: jnp.where(passed, x, if_failed(x)), results)


def _check_concrete(failed: Array, *leaves: Array, check: _Check) -> Array:
    """Run a check outside any compiled program, where Python can raise or warn directly."""
    passed = not _on_host(failed).any()
    if not passed:
        error = check.explain([_on_host(leaf) for leaf in leaves])
        if check.fatal:
            raise error
        warn(str(error))
    return jax.device_put(np.array(passed))


def _on_host(array: Array) -> np.ndarray:
    """Copy all of `array` to the host, even if other processes hold parts of it."""
    if getattr(array, "is_fully_addressable", True):
        return np.asarray(jax.device_get(array))
    return multihost_utils.process_allgather(array, tiled=True)


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, check: _Check) -> tuple[Array, None]:
    size = jax_compat.batch_size(operands, axes)
    batched = [batching.bdim_at_front(x, axis, size) for x, axis in zip(operands, axes, strict=True)]
    return _check_p.bind(*batched, check=check), None


def _lower(ctx: mlir.LoweringRuleContext, *operands: ir.Value, check: _Check) -> Sequence:
    mesh = jax_compat.mesh_being_lowered(ctx)
    # `warning_prefix` is None if the devices can raise. Otherwise the failure is reported without raising, and any
    # warning starts with this text, which is empty for a `warn_if`.
    warning_prefix = _why_not_raise(ctx, mesh, check) if check.fatal else ""
    if warning_prefix is None:
        run = functools.partial(_raise_together, mesh, check)
    else:
        collector = _current_collector.get() if DEFERRING in mesh.manual_axes else None
        if collector:
            collector.has_checks = True
        run = functools.partial(_report_alone, mesh, functools.partial(_report, check, collector, warning_prefix))
    with jax.sharding.use_abstract_mesh(mesh) if mesh.manual_axes else contextlib.nullcontext():
        return jax_compat.lower_locally(lambda failed, *leaves: [run(jnp.any(failed), leaves)], ctx, operands)


def _why_not_raise(ctx: mlir.LoweringRuleContext, mesh: AbstractMesh, check: _Check) -> str | None:
    """Return None if all devices can raise together, and else the start of the warning that replaces the error."""
    if DEFERRING in mesh.manual_axes:
        return "A parallel call gave NaN, because it cannot raise under `jit` or in a backward pass: "
    if all(mesh.shape[axis] == 1 for axis in mesh.manual_axes):
        return None
    if not jax_compat.is_reached_by_all_devices(check):
        return (
            "A device of a `shard_map` gave NaN. It cannot raise inside a `cond`, a `while` or an ODE solve that may "
            "run differently on each device, because the other devices would wait for it: "
        )
    if jax_compat.would_risk_deadlock_with_collective(ctx, mesh.size):
        return (
            "A device of a `shard_map` gave NaN. To raise, it must tell the other devices, and with so few cores that "
            f"could deadlock jax {jax.__version__}. Upgrade to jax 0.12.2 to have this raised: "
        )
    return None


def _raise_together(mesh: AbstractMesh, check: _Check, failed: Array, leaves: Sequence[Array]) -> Array:
    """Raise on every device if any has failed. Every device must reach this code."""
    manual = tuple(axis for axis in mesh.manual_axes if mesh.shape[axis] > 1)
    all_axes = tuple(axis for axis in mesh.axis_names if mesh.shape[axis] > 1)

    def fail(failed: Array, *leaves: Array) -> Array:
        # The `pmin` finds the first device that failed, and is needed even where all devices hold the same evidence.
        # XLA runs collectives in the same order on all devices, so after the `pmin` no device is still inside an
        # earlier collective, and none starts a later one before it raises. Without the `pmin`, a collective that does
        # not depend on the check could still be running.
        first = lax.pmin(jnp.where(failed, lax.axis_index(all_axes), mesh.size), all_axes) if all_axes else np.int32(0)
        if manual:
            leaves = tuple(lax.all_gather(leaf, all_axes)[first] for leaf in leaves)
        return jax_compat.call_host(functools.partial(_raise, check, mesh, manual), first, *leaves)

    anywhere = lax.pmax(failed.astype(np.int32), manual) > 0 if manual else failed
    return _passed_unless(anywhere, _on_each_device(mesh, fail), failed, *leaves)


def _raise(check: _Check, mesh: AbstractMesh, manual: tuple, first: np.ndarray, *leaves: np.ndarray) -> None:
    """Raise the check's error on the host.

    `first` is the number of the first device that failed. `manual` names the mesh axes of size over 1 that an enclosing
    `shard_map` maps over.
    """
    error = check.explain(leaves)
    if manual:
        position = dict(zip(mesh.axis_names, np.unravel_index(first, mesh.axis_sizes), strict=True))
        place = ", ".join(f"{axis}={position[axis]}" for axis in manual)
        # The place goes into the message, because text from `add_note` is lost when the error passes through XLA.
        error.args = (f"{error}\nThe first device of the `shard_map` to fail is at {place}.",)
    raise error


def _report_alone(mesh: AbstractMesh, report: Callable[..., None], failed: Array, leaves: Sequence[Array]) -> Array:
    """Call `report` from the device that failed, with no communication between the shards of a `shard_map`."""
    replica_axes = tuple(axis for axis in mesh.axis_names if axis not in mesh.manual_axes and mesh.shape[axis] > 1)

    def report_once(replica: np.ndarray, *leaves: np.ndarray) -> None:
        if replica == 0:  # Devices that differ only along automatic or explicit axes hold the same evidence.
            report(leaves)

    def fail(*leaves: Array) -> Array:
        return jax_compat.call_host(report_once, lax.axis_index(replica_axes) if replica_axes else np.int32(0), *leaves)

    return _passed_unless(failed, _on_each_device(mesh, fail), *leaves)


def _report(check: _Check, collector: Collector | None, warning_prefix: str, leaves: Sequence[np.ndarray]) -> None:
    """Hand a failure to `collector`, or else warn of it. This runs on one device alone, so it must not raise."""
    try:
        error = check.explain(leaves)
    except Exception as unexplained:
        error = unexplained
    if collector and collector._accept(check, Failure(error, check.fatal)):
        return
    try:
        warn(f"{warning_prefix}{error}")
    except DensorWarning as warning:  # The user has turned warnings into errors.
        warnings.showwarning(warning, DensorWarning, __file__, 0)


def _passed_unless(failed: Array, fail: Callable[..., Array], *operands: Array) -> Array:
    """Return True if `failed` is false. Otherwise return `fail(*operands)`, which reports the failure."""
    return lax.cond(failed, fail, lambda *_: jnp.array(True), *operands)


def _on_each_device(mesh: AbstractMesh, function: Callable[..., Array]) -> Callable[..., Array]:
    """Wrap `function` in a `shard_map` over the axes of `mesh` that are not yet manual, so that every device runs it.

    Its arguments and its result are replicated along those axes.
    """
    rest = frozenset(mesh.axis_names) - frozenset(mesh.manual_axes)
    if not rest or mesh.size == 1:
        return function
    replicated = PartitionSpec()
    return jax.shard_map(
        function, mesh=mesh, in_specs=replicated, out_specs=replicated, axis_names=rest, check_vma=False
    )


_check_p.def_impl(_check_concrete)
_check_p.def_abstract_eval(lambda *operands, check: jax_compat.result_type(operands, (), np.dtype(bool)))
batching.primitive_batchers[_check_p] = _batch
mlir.register_lowering(_check_p, _lower, cacheable=False)  # How a check is lowered depends on the code around it.

# At exit, JAX would raise the error of a failed check again, even if the user has caught it. The message of such an
# error includes the callback's traceback, so the name of this file identifies the errors to drop.
atexit.register(jax_compat.forget_failed_computations, mentioning=__file__)
