"""The arguments of `solve`, checked and brought to their types. Traced values are checked when the solve runs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from densor._common.arguments import as_array
from densor._common.flattening import FlatLayout
from densor._common.jax_compat import is_traced, unsharded


def _concrete(*values: Any) -> bool:
    return not any(map(is_traced, jax.tree.leaves(values)))


def _numeric(name: str, value: Any, kinds: str) -> Any:
    """`value` as an array or a Python number."""
    if type(value) in (int, float, complex):
        dtype = np.dtype(type(value))
    else:
        value = unsharded(as_array(name, value))
        dtype = value.dtype
    if ("f" if jnp.issubdtype(dtype, jnp.floating) else getattr(dtype, "kind", "")) not in kinds:
        wanted = "numbers" if "c" in kinds else "real numbers"
        raise TypeError(f"`{name}` must hold {wanted}, not {dtype}.")
    return value


def is_untyped(value: Any) -> bool:
    """Whether a number leaves its floating type open."""
    return type(value) in (int, float, complex) or jax.typeof(value).weak_type or value.dtype.kind in "iu"


def state_leaves(y0: Any) -> tuple[list[Any], Any]:
    pairs, structure = jax.tree.flatten_with_path(y0)
    leaves = [_numeric("y0" + jax.tree_util.keystr(path), leaf, "iufc") for path, leaf in pairs]
    if not sum(np.size(leaf) for leaf in leaves):
        raise ValueError("`y0` holds no numbers, so there is nothing to solve.")
    return leaves, structure


def state_types(leaves: list[Any]) -> list[np.dtype]:
    """Python numbers and integers follow the typed leaves, or else JAX's default."""
    typed = [jnp.finfo(jax.typeof(leaf).dtype).dtype for leaf in leaves if not is_untyped(leaf)]
    real = max(typed, key=lambda dtype: dtype.itemsize, default=jax.dtypes.canonicalize_dtype(float))
    untyped = {False: real, True: np.promote_types(real, np.complex64)}
    return [np.dtype(untyped[jnp.iscomplexobj(x)] if is_untyped(x) else jax.typeof(x).dtype) for x in leaves]


def as_type(value: Any, dtype: np.dtype) -> Array:
    return jnp.asarray(value, dtype) if is_traced(value) or isinstance(value, jax.Array) else np.asarray(value, dtype)  # type: ignore[return-value]


def times(given: dict[str, Any], default: np.dtype) -> dict[str, Any]:
    """t0, t1, dt0, saveat and jump_ts in one type: the widest that any has, or else the state's."""
    found = {name: _numeric(name, value, "iuf") for name, value in given.items() if value is not None}
    for name, value in found.items():
        if name in ("saveat", "jump_ts") and np.ndim(value) > 1:
            raise ValueError(f"`{name}` must be a list of times, but it has shape {np.shape(value)}.")
        if name not in ("saveat", "jump_ts") and np.ndim(value):
            raise ValueError(
                f"`{name}` must be one number, but it has shape {np.shape(value)}. For several, use jax.vmap."
            )
    typed = [jax.typeof(x).dtype for n, x in found.items() if n in ("t0", "t1") and not is_untyped(x)]
    dtype = max([default, *typed], key=lambda dtype: dtype.itemsize)
    converted = {name: as_type(value, dtype) for name, value in found.items()}
    _check_span(found, converted)
    for name in {"saveat", "jump_ts"} & set(converted):
        converted[name] = converted[name].reshape(-1)
    _check_saves(converted)
    return dict.fromkeys(given) | converted


def _check_span(given: dict[str, Any], rounded: dict[str, Any]) -> None:
    for name, value in rounded.items():
        if _concrete(value) and not (np.isfinite(value) | (name == "jump_ts") & np.isinf(value)).all():
            raise ValueError(f"`{name}` must be finite in {value.dtype}, but it is {given[name]}.")
    if "dt0" in rounded and _concrete(rounded["dt0"]) and rounded["dt0"] == 0:
        raise ValueError("`dt0` must not be 0. Leave it out to have the first step chosen.")
    if _concrete(rounded["t0"], rounded["t1"]):
        span, kept = (float(each["t1"]) - float(each["t0"]) for each in (given, rounded))
        if abs(kept - span) > 1e-3 * abs(span):
            raise ValueError(
                f"`t1 - t0` is {span:g}, but the resolution of time in {rounded['t0'].dtype} near "
                f"{float(given['t0']):g} makes it {kept:g}. Shift time so that it starts at 0, or use float64."
            )


def _check_saves(found: dict[str, Any]) -> None:
    if "saveat" not in found or not _concrete(found["saveat"], found["t0"], found["t1"]):
        return
    ts, t0, t1 = (np.asarray(found[name]) for name in ("saveat", "t0", "t1"))
    slack = 4 * np.finfo(ts.dtype).eps * max(abs(t0), abs(t1))
    if (outside := np.flatnonzero((ts < min(t0, t1) - slack) | (ts > max(t0, t1) + slack))).size:
        raise ValueError(
            f"`saveat[{outside[0]}]` is {ts[outside[0]]}, which is outside the span from t0 = {t0} to t1 = {t1}."
        )
    if (unsorted := np.flatnonzero(np.diff(ts) * np.sign(t1 - t0) < 0)).size:
        n = unsorted[0]
        raise ValueError(
            f"`saveat` must be sorted from t0 to t1, but `saveat[{n}]` is {ts[n]} and the next is {ts[n + 1]}."
        )


def tolerance(name: str, given: Any, layout: FlatLayout) -> Any:
    """One number, or a list with a number or an array for each leaf."""
    if jax.tree_util.all_leaves([given]) and np.ndim(given) == 0:
        return checked_tolerance(name, given, ())
    template = jax.tree.unflatten(layout.tree, range(len(layout.shapes)))
    try:
        leaves = (
            [given]
            if len(layout.shapes) == 1 and layout.tree.num_nodes == 1
            else jax.tree.leaves(jax.tree.broadcast(given, template))
        )
    except ValueError:
        raise ValueError(
            f"`{name}` must be a number or match `y0`, which is {layout.tree}; it is {jax.tree.structure(given)}."
        ) from None
    triples = zip(layout.names, leaves, layout.shapes, strict=True)
    return [checked_tolerance(name + leaf[1:], value, shape) for leaf, value, shape in triples]


def checked_tolerance(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    value = _numeric(name, value, "iuf")
    trailing = zip(reversed(np.shape(value)), reversed(shape), strict=False)
    if np.ndim(value) > len(shape) or any(size not in (1, full) for size, full in trailing):
        raise ValueError(f"`{name}` has shape {np.shape(value)}, which does not broadcast to its leaf's {shape}.")
    if _concrete(value) and not np.all(np.asarray(value) >= 0):
        raise ValueError(f"`{name}` must be at least 0, but it is {value}.")
    return float(value) if type(value) is int else value


def check_field(output: FlatLayout, state: FlatLayout) -> None:
    if output.tree != state.tree:
        odd = sorted(set(output.names) ^ set(state.names))
        where = f" They differ at {odd[0]}." if odd else ""
        raise ValueError(f"`f` must return the structure of `y0`, {state.tree}, but it returned {output.tree}.{where}")
    for name, shape, wanted, dtype, kind in zip(
        state.names, output.shapes, state.shapes, output.dtypes, state.dtypes, strict=True
    ):
        if shape != wanted:
            raise ValueError(f"`f` returned shape {shape} for {name}, which has shape {wanted}.")
        if dtype.kind == "c" and kind.kind != "c":
            raise TypeError(f"`f` returned {dtype} for {name}, which is {kind}. Make that leaf of `y0` complex.")


def check_event(output: FlatLayout) -> None:
    if len(output.shapes) != 1 or output.sizes != [1] or output.dtypes[0].kind in "bc":
        found = ", ".join(f"{dtype}{shape}" for dtype, shape in zip(output.dtypes, output.shapes, strict=True))
        raise ValueError(
            f"`event` must return one real number whose sign changes, such as y[0] - 1, not {found or None}."
        )
