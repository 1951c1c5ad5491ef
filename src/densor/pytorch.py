"""Calling a JAX function from PyTorch, as one node of PyTorch's autograd graph.

The forward pass runs the function under `jax.linearize`. Besides the results, that gives the *linear map* from changes
of the inputs to changes of the results, which holds the intermediate arrays that it needs (the *residuals*). The
backward pass transposes this map, so it does not run the function again. A backward pass that must itself be
differentiable (`create_graph=True`) instead calls `_Gradient`, a JAX function of the inputs and the cotangents, through
the same kind of node. Repeating that step gives derivatives of any order.

Tensors and arrays share their memory through DLPack. JAX assumes that an array never changes, while PyTorch changes
tensors in place. Three rules keep the two apart.

- Every call waits for JAX to finish, so no computation is still reading an input when PyTorch continues.
- The residuals may be the inputs themselves, so the inputs are saved with `save_for_backward`. PyTorch then refuses a
  backward pass after an input has changed in place.
- A result is handed over without a copy only if nothing else uses its memory (see `_take_tensor`).

PyTorch is imported inside the functions, so that this module loads quickly and also where PyTorch is not installed.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from densor._common.arguments import check_callable
from densor._common.pytrees import Partitioned, StaticPart, is_array, is_inexact, is_key, partition

if TYPE_CHECKING:
    from torch import Tensor

# XLA's compiled code assumes that the address of each argument is a multiple of this number of bytes.
_ALIGNMENT = 64
# A result of fewer bytes than this is copied, because that is faster than finding out whether it may be shared.
_SMALLEST_SHARED_RESULT = 1 << 20
_NUMBERS = (bool, int, float, complex)
_JITTED = type(jax.jit(abs))


def as_torch(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a JAX function so that it takes and returns PyTorch tensors, with derivatives of any order.

    The arguments and the result may be any pytrees. Each tensor among the arguments reaches `function` as a JAX array,
    and each array in the result comes back as a tensor, unless it is a random key or has the type `float0`. All other
    values pass unchanged. If an argument is a float64 or complex128 tensor, the call and its backward passes run with
    `jax_enable_x64` on.

    `function` runs in Python on every call, so it may branch on values and sees changes in the variables that it reads.
    For the least overhead, pass `jax.jit(function)`: the forward and backward passes are then one compiled call each.
    A backward pass with `create_graph=True` runs `function` again, and needs it to compute the same thing.

    >>> import torch
    >>> x = torch.tensor([0.0, 0.0], requires_grad=True)
    >>> as_torch(jax.nn.logsumexp)(x).backward()
    >>> x.grad
    tensor([0.5000, 0.5000])
    """
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ImportError(
            "`as_torch` needs PyTorch. Run `pip install torch`, or install densor's `torch` extra."
        ) from error
    check_callable("function", function)

    def is_dynamic(leaf: object) -> bool:
        return isinstance(leaf, torch.Tensor) or is_array(leaf) or type(leaf) in _NUMBERS

    @functools.wraps(function, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # `torch.compile` must not try to trace the Python code of JAX.
            return torch.compiler.disable(wrapper)(*args, **kwargs)
        arguments = partition((args, kwargs), is_dynamic)
        is_double = any(x.dtype in (torch.float64, torch.complex128) for x in arguments.leaves if torch.is_tensor(x))
        x64 = is_double or jax.enable_x64.value
        return _apply(_Flat(function, arguments.static), arguments.leaves, x64)

    return wrapper


@dataclasses.dataclass(frozen=True)
class _Flat:
    """The user's function as a function of a flat list of arrays and numbers. `static` holds its other arguments."""

    function: Callable[..., Any]
    static: StaticPart

    def __call__(self, inputs: Sequence[Any]) -> Partitioned:
        args, kwargs = self.static.fill(inputs)
        return partition(self.function(*args, **kwargs), _becomes_tensor)

    def is_compiled(self, inputs: Sequence[Any]) -> bool:
        """Return whether the user's function is jitted, and a further `jit` around this call would change nothing."""
        if not isinstance(self.function, _JITTED):
            return False
        if all(map(is_array, inputs)):
            return True
        examples = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) if is_array(x) else type(x)() for x in inputs)
        return _accepts_tracers(self, examples)


@functools.lru_cache(maxsize=256)
def _accepts_tracers(function: _Flat, examples: tuple) -> bool:
    """Return whether every input can be traced. That fails if the user has declared a number a static argument."""
    try:
        jax.eval_shape(function, examples)
    except Exception:  # Any error with another cause is raised again when the function is called.
        return False
    return True


@dataclasses.dataclass(frozen=True)
class _Gradient:
    """The backward pass of `function`, as a function of its inputs followed by the cotangents of its results.

    `varied` lists the indices of the inputs that need a gradient, and `used` those of the results with a cotangent.
    """

    function: _Flat | _Gradient
    varied: tuple[int, ...]
    used: tuple[int, ...]

    def __call__(self, inputs: Sequence[Any]) -> Partitioned:
        inputs, cotangents = inputs[: -len(self.used)], inputs[-len(self.used) :]
        _, linear = _linearize(self.function, self.varied, inputs)
        return partition(_transpose(_types_of(inputs, self.varied), self.used, linear, cotangents))

    def is_compiled(self, inputs: Sequence[Any]) -> bool:
        return self.function.is_compiled(inputs[: -len(self.used)])


def _linearize(function: _Flat | _Gradient, varied: tuple[int, ...], inputs: Sequence[Any]) -> tuple[Partitioned, Any]:
    """Return the results of `function`, and its linear map for the inputs at the indices `varied` if there are any."""
    if not varied:
        return function(inputs), None

    def of_varied(*values: Array) -> tuple[list[Array | None], Partitioned]:
        replacements = dict(zip(varied, values, strict=True))
        results = function([replacements.get(i, x) for i, x in enumerate(inputs)])
        return [x if _is_differentiable(x) else None for x in results.leaves], results

    _, linear, results = jax.linearize(of_varied, *(inputs[i] for i in varied), has_aux=True)
    return results, linear


def _transpose(types: tuple, used: tuple[int, ...], linear: Any, cotangents: Sequence[Array]) -> list[Array]:
    """Return the gradients of the inputs of `linear`, which have the given `types`, in PyTorch's convention.

    The results that are not in `used` are dropped before transposing. Giving them cotangents of 0 would waste work,
    such as a linear solve for the potentials of a transport problem, and an infinite derivative would turn into NaN.
    For complex numbers, PyTorch's cotangents and gradients are the conjugates of JAX's.
    """

    def used_tangents(*tangents: Array) -> list[Array]:
        results = linear(*tangents)
        return [results[i] for i in used]

    return [x.conj() for x in jax.linear_transpose(used_tangents, *types)([x.conj() for x in cotangents])]


_jitted_linearize = jax.jit(_linearize, static_argnums=(0, 1))
_jitted_transpose = jax.jit(_transpose, static_argnums=(0, 1))


def _types_of(inputs: Sequence[Any], indices: tuple[int, ...]) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(inputs[i].shape, inputs[i].dtype) for i in indices)


def _becomes_tensor(leaf: Any) -> bool:
    """Return whether a leaf of a result is returned as a tensor. PyTorch has no dtype for random keys or `float0`."""
    return is_array(leaf) and not is_key(leaf) and leaf.dtype != jax.dtypes.float0


def _is_differentiable(leaf: object) -> bool:
    return isinstance(leaf, Array) and is_inexact(leaf)


def _is_on_several_devices(leaf: object) -> bool:
    return isinstance(leaf, Array) and len(leaf.devices()) > 1


def _apply(function: _Flat | _Gradient, inputs: Sequence[Any], x64: bool) -> Any:
    """Call `function` on tensors and other inputs, record the call for autograd, and return its pytree of results."""
    import torch

    *tensors, static = _autograd_function().apply(_Call(function, x64, torch.is_grad_enabled()), *inputs)
    return static.fill(tensors)


@functools.cache
def _autograd_function() -> Any:
    """Return the class of the autograd nodes. It passes the work on to a `_Call`, which is its first argument."""
    import torch

    class JaxFunction(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, call: _Call, *inputs: Any) -> tuple:
            ctx.call = call
            return call.forward(ctx, inputs)

        @staticmethod
        def backward(ctx: Any, *cotangents: Tensor | None) -> tuple:
            return None, *ctx.call.backward(ctx, cotangents)

    return JaxFunction


class _Call:
    """One call of a JAX function, with what its backward pass must remember.

    JAX's `enable_x64` applies to one thread for a while, and the backward pass runs later and perhaps on another
    thread. So the setting is stored here, and both passes enter it.
    """

    def __init__(self, function: _Flat | _Gradient, x64: bool, grad_enabled: bool):
        self.function, self.x64, self.grad_enabled = function, x64, grad_enabled

    def forward(self, ctx: Any, inputs: Sequence[Any]) -> tuple:
        """Return the results as tensors, followed by the `StaticPart` of their pytree."""
        import torch

        tensors = {i: x for i, x in enumerate(inputs) if torch.is_tensor(x)}
        self.varied = tuple(i for i, x in tensors.items() if x.requires_grad and self.grad_enabled)
        if self.varied:  # PyTorch cannot notice a change in a NumPy array, so the backward pass needs its own copy.
            inputs = [x.copy() if isinstance(x, np.ndarray) else x for x in inputs]
        self.others = [None if i in tensors else x for i, x in enumerate(inputs)]
        self.device = next((x.device for x in tensors.values()), None)
        # PyTorch turns gradients off inside `forward`. The caller's mode is restored here. If the user's function
        # closes over a tensor that requires a gradient, and converts it to an array, PyTorch raises an error only while
        # gradients are on. Without that error, the tensor would silently get no gradient.
        with jax.enable_x64(self.x64), torch.set_grad_enabled(self.grad_enabled):
            results, linear = self._run(inputs)
            differentiable = [_is_differentiable(x) for x in results.leaves]
            # A result on several devices is gathered onto one, so its cotangent will have to be spread out again.
            self.shardings = {i: x.sharding for i, x in enumerate(results.leaves) if _is_on_several_devices(x)}
            outputs = self._take_tensors(results.leaves)
        # The linear map rides on an empty saved tensor, so that PyTorch frees its residuals after the backward pass.
        carrier = torch.empty(0)
        carrier.linear = linear
        ctx.save_for_backward(carrier, *tensors.values())
        ctx.mark_non_differentiable(*(x for x, keep in zip(outputs, differentiable, strict=True) if not keep))
        ctx.set_materialize_grads(False)
        return *outputs, results.static

    def backward(self, ctx: Any, all_cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Return a gradient or None for each input."""
        import torch

        carrier, *tensors = ctx.saved_tensors
        saved = iter(tensors)
        inputs = [next(saved) if x is None else x for x in self.others]
        used = tuple(i for i, x in enumerate(all_cotangents) if x is not None)
        cotangents = [all_cotangents[i] for i in used]
        if not used:
            return [None] * len(inputs)

        def first_order(linear: Any) -> list[Tensor]:
            """Return the gradients, by transposing the linear map `linear` of the forward pass.

            If `linear` is None, the forward pass is run again to get it.
            """
            with jax.enable_x64(self.x64):
                if linear is None:
                    _, linear = self._run(inputs)
                arrays = [self._as_cotangent(i, x) for i, x in zip(used, cotangents, strict=True)]
                transpose = _jitted_transpose if self.is_compiled else _transpose
                return self._take_tensors(jax.block_until_ready(transpose(self.types, used, linear, arrays)))

        # Hooks on saved tensors, such as those of `torch.utils.checkpoint`, return a carrier without the linear map.
        linear = getattr(carrier, "linear", None)
        if torch.is_grad_enabled():  # This is a backward pass with `create_graph=True`.
            gradients = _apply(_Gradient(self.function, self.varied, used), [*inputs, *cotangents], self.x64)
            # That ran the user's Python code again, which may now compute something else. Gradients near 0 can also
            # differ by rounding alone, so a difference is confirmed by repeating the exact steps of the forward pass.
            if linear is not None and not self.is_compiled:
                expected = first_order(linear)
                if not _agree(gradients, expected) and not _agree(first_order(None), expected):
                    raise RuntimeError(
                        "The function given to `as_torch` has changed since the forward pass, and `create_graph=True` "
                        "must run it again. Pass the values that change, such as a random key, as arguments."
                    )
        else:
            gradients = first_order(linear)
        by_input = dict(zip(self.varied, gradients, strict=True))
        return [by_input.get(i) for i in range(len(inputs))]

    def _run(self, inputs: Sequence[Any]) -> tuple[Partitioned, Any]:
        """Return the function's results and its linear map, once JAX has finished computing both."""
        arrays = [_as_array(x) for x in inputs]
        self.types = _types_of(arrays, self.varied)
        self.is_compiled = self.function.is_compiled(arrays)
        linearize = _jitted_linearize if self.is_compiled else _linearize
        results, linear = linearize(self.function, self.varied, arrays)
        if not self.is_compiled:
            # A residual may share the memory of a tensor or a NumPy array that the function closes over, which the user
            # could change before the backward pass.
            linear = jax.tree.map(lambda x: x if any(x is each for each in arrays) else copy.copy(x), linear)
        return jax.block_until_ready((results, linear))

    def _as_cotangent(self, index: int, tensor: Tensor) -> Array:
        """Return `tensor` as an array on the devices that held the result at `index`."""
        array = _as_array(tensor)
        return jax.device_put(array, self.shardings[index]) if index in self.shardings else array

    def _take_tensors(self, arrays: list[Any]) -> list[Tensor]:
        """Empty the list `arrays`, and return its items as tensors on the device of the inputs."""
        return [_take_tensor(arrays).to(self.device) for _ in range(len(arrays))][::-1]


def _agree(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    """Return whether each pair of tensors is equal in about half of the digits of its largest finite element."""
    import torch

    for a, b in zip(first, second, strict=True):
        scale = b.abs().nan_to_num(0, 0).max().item() if b.numel() else 0
        if not torch.allclose(a, b, rtol=0, atol=scale * torch.finfo(b.dtype).eps ** 0.5, equal_nan=True):
            return False
    return True


def _as_array(value: Any) -> Any:
    """Return a tensor as a JAX array, which shares its memory if the layout allows. Other values pass unchanged."""
    import torch

    if not torch.is_tensor(value):
        return value
    if value.layout != torch.strided:
        raise TypeError(f"`as_torch` takes only dense tensors, not {value.layout}. Convert it with `to_dense()`.")
    tensor = value.detach().resolve_conj().resolve_neg().contiguous()
    if tensor.dtype in (torch.int64, torch.uint64) and not jax.enable_x64.value:
        tensor = tensor.to(torch.int32 if tensor.dtype == torch.int64 else torch.uint32)
        if not torch.equal(tensor.to(value.dtype), value):
            raise OverflowError(f"A {value.dtype} tensor has values that need 64 bits. Turn on `jax_enable_x64`.")
    # Copy a tensor that JAX cannot share: one that is misaligned, one with no memory (as PyTorch's all-zero cotangents
    # have the address 0), or one in pinned memory, which DLPack presents as another kind of device.
    if tensor.data_ptr() % _ALIGNMENT or not tensor.data_ptr() or tensor.is_pinned():
        tensor = torch.empty_like(tensor).copy_(tensor)
    if tensor.is_cuda:  # PyTorch may still be reading an earlier result whose memory JAX is now free to reuse.
        torch.cuda.current_stream(tensor.device).synchronize()
    with torch.cuda.device_of(tensor):
        return jax.dlpack.from_dlpack(tensor)


def _take_tensor(arrays: list[Any]) -> Tensor:
    """Remove the last of `arrays`, and return it as a tensor that may safely be changed in place.

    A result may be an input, a residual, another result, or a constant that the function keeps, and must then be
    copied. To find out, its memory is wrapped in a new array and the old one is dropped, which is why the caller must
    give up its reference. The memory is in use elsewhere if the old array survives, or another has the same address.
    """
    import torch

    array = arrays.pop()
    if not isinstance(array, Array):
        return torch.from_numpy(np.array(array))
    if _is_on_several_devices(array):
        return torch.from_dlpack(jax.device_put(array, array.addressable_shards[0].device)).clone()
    if array.nbytes >= _SMALLEST_SHARED_RESULT:
        old = weakref.ref(array)
        array = jax.make_array_from_single_device_arrays(array.shape, array.sharding, [array])
        if old() is None and not any(_may_overlap(array, other) for other in jax.live_arrays(array.device.platform)):
            return torch.from_dlpack(_in_own_memory(array).block_until_ready())
    return torch.from_dlpack(array).clone()


def _may_overlap(array: Array, other: Array) -> bool:
    """Return whether `other` is a different array that may use the memory of `array`."""
    if other is array or other.dtype != array.dtype or other.size < array.size:
        return False
    try:
        return _is_on_several_devices(other) or other.unsafe_buffer_pointer() == array.unsafe_buffer_pointer()
    except RuntimeError:  # The other array has been deleted, or its computation has failed.
        return False


@functools.partial(jax.jit, donate_argnums=0)
def _in_own_memory(array: Array) -> Array:
    """Return `array` in the same memory if JAX owns that memory, and in a copy if it is borrowed, as from NumPy."""
    return array
