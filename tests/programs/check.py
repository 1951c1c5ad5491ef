"""Compares a compiled random program with the interpreter: values, derivatives and batches."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import pytest

import densor
from programs import interpreter
from programs.generator import random_program
from programs.interpreter import State, Value, numbers
from programs.jets import Ball, Jet, Unspecified
from programs.syntax import Program

Arrays = Mapping[str, Any]
Function = Callable[[Arrays], Arrays]


def assert_within(actual: Any, expected: Ball, what: str) -> None:
    actual, mid, radius = np.broadcast_arrays(np.asarray(actual, np.float64), expected.mid, expected.radius)
    with np.errstate(invalid="ignore"):
        right = (abs(actual - mid) <= radius) | (actual == mid) | (np.isnan(actual) & np.isnan(mid))
    if not right.all():
        at = tuple(map(int, np.argwhere(~right)[0]))
        raise AssertionError(
            f"{what}: {np.sum(~right)} of {right.size} elements are wrong. "
            f"At {at} it is {actual[at]}, not {mid[at]} within {radius[at]:.3g}."
        )


def _assert_result(actual: Any, expected: Value, dtype: np.dtype, what: str) -> None:
    wanted = {"f": dtype, "i": np.dtype("int32"), "b": np.dtype(bool)}[interpreter.kind_of(expected)]
    found, wanted = (actual.dtype, actual.shape), (wanted, numbers(expected).shape)
    if found != wanted:
        raise AssertionError(f"{what} is {found}, not {wanted}.")
    assert_within(actual, expected.value if isinstance(expected, Jet) else Ball(expected, 0.0, 0.0), what)


def _inner(a: Arrays, b: Arrays) -> float:
    return sum(float(np.sum(np.asarray(a[name], np.float64) * b[name])) for name in b)


class _Case:
    """A program and the interpreter's results for it. They are computed once, and serve every back end."""

    def __init__(self, seed: int, make: Callable[[int], Program]) -> None:
        self.seed, self.program = seed, make(seed)
        self.state = interpreter.run(self.program, self.program.inputs)
        self.x64 = self.program.dtype == np.float64 or seed % 4 == 0

    def random_like(self, rng: np.random.Generator, names: list[str]) -> dict[str, np.ndarray]:
        return {n: np.asarray(rng.normal(size=self.state.shapes[n]), self.program.dtype) for n in names}

    def floats(self, names: Any) -> list[str]:
        return [name for name in names if isinstance(self.state.tensors[name], Jet)]

    @functools.cached_property
    def derivatives(self) -> tuple[Arrays, Arrays, Arrays, State]:
        """Two directions for most float inputs, a weight for each float result, and the derivatives along them."""
        rng, names = np.random.default_rng([self.seed, 1]), self.floats(self.program.inputs)
        varied = [name for name in names if rng.random() < 0.85] or names
        u, w = self.random_like(rng, varied), self.random_like(rng, varied)
        weights = self.random_like(rng, self.floats(self.program.results))
        return u, w, weights, interpreter.run(self.program, self.program.inputs, (u, w))

    @functools.cached_property
    def batch(self) -> tuple[dict[str, int], list[Arrays], list[State]]:
        """A random batch: the batch axis of some inputs, and the inputs and the results of each member."""
        rng, inputs = np.random.default_rng([self.seed, 2]), self.program.inputs
        mapped = [name for name in inputs if rng.random() < 0.4] or [str(rng.choice(list(inputs)))]
        axes = {name: int(rng.integers(inputs[name].ndim + 1)) for name in mapped}
        largest = max(np.prod([len(span) for span in box.values()]) for box in self.state.boxes)
        count = rng.choice([1, 2, 3, 5, 9]) if largest < 5000 else 2
        members, states = [inputs], [self.state]
        for _ in range(2 * count):
            member = inputs | {name: _shuffled(rng, inputs[name]) for name in mapped}
            with contextlib.suppress(Unspecified):
                if len(members) < count:
                    states.append(interpreter.run(self.program, member))
                    members.append(member)
        return axes, members, states


def _shuffled(rng: np.random.Generator, array: np.ndarray) -> np.ndarray:
    """Return other data from the same domain as `array`."""
    if array.size == 1 and array.dtype.kind == "f":
        return np.asarray(array * rng.choice([-1, -0.5, 0.5]), array.dtype)
    return rng.permutation(array.ravel()).reshape(array.shape)


_case = functools.lru_cache(maxsize=1)(_Case)


def _function(program: Program, backend: str) -> Function:
    kernel = densor.define(program.source, backend=backend)

    def function(inputs: Arrays) -> Arrays:
        results = kernel(*(inputs[name] for name in program.inputs), *program.static_sizes)
        return dict(zip(program.results, results if program.results[1:] else [results], strict=True))

    return function


def _check_values(case: _Case, function: Function) -> None:
    program = case.program
    inputs = {name: a.item() if a.ndim == 0 and case.seed % 2 else a for name, a in program.inputs.items()}
    if case.state.out_of_range:
        with pytest.raises(densor.ProgramError):
            function(inputs)
        function = jax.jit(function)
    for name, result in function(inputs).items():
        _assert_result(result, case.state.tensors[name], program.dtype, f"`{name}`")


def _check_derivatives(case: _Case, function: Function, second: bool) -> None:
    """Check the results, their jvp, a gradient and that gradient's derivative along w, in one compilation."""
    u, w, weights, state = case.derivatives
    reverse_twice = case.seed % 5 == 3

    def differentiate(inputs: Arrays, weights: Arrays, w: Arrays) -> Any:
        def results_of(varied: Arrays) -> Arrays:
            results = function({**inputs, **varied})
            return {name: results[name] for name in weights}

        def gradient_of(varied: Arrays) -> Arrays:
            return jax.vjp(results_of, varied)[1](weights)[0]

        varied = {name: inputs[name] for name in w}
        if not second:
            gradient, curvature = gradient_of(varied), None
        elif reverse_twice:
            gradient, pull = jax.vjp(gradient_of, varied)
            (curvature,) = pull(w)
        else:
            gradient, curvature = jax.jvp(gradient_of, (varied,), (w,))
        return *jax.jvp(results_of, (varied,), (w,)), gradient, curvature

    def weighted(part: int) -> Ball:
        balls = [(state.tensors[name].parts[part], weight) for name, weight in weights.items()]
        mid = sum(np.sum(ball.mid * weight) for ball, weight in balls)
        radius = sum(np.sum((ball.radius + ball.unit * abs(ball.mid)) * abs(weight)) for ball, weight in balls)
        return Ball(mid, radius, 0.0)

    results, tangents, gradient, curvature = jax.jit(differentiate)(case.program.inputs, weights, w)
    for name in weights:
        assert_within(results[name], state.tensors[name].value, f"`{name}` under differentiation")
        assert_within(tangents[name], state.tensors[name].parts[2], f"the jvp of `{name}`")
    assert_within(_inner(gradient, u), weighted(1), "the gradient")
    if second:
        mode = "reverse" if reverse_twice else "forward"
        assert_within(_inner(curvature, u), weighted(3), f"the second derivative, {mode} over reverse")


def _check_batch(case: _Case, function: Function) -> None:
    axes, members, states = case.batch
    inputs = members[0] | {n: np.stack([member[n] for member in members], axis) for n, axis in axes.items()}
    results = jax.jit(jax.vmap(function, ({name: axes.get(name) for name in inputs},)))(inputs)
    for name, result in results.items():
        for n, (member, state) in enumerate(zip(np.asarray(result), states, strict=True)):
            what = f"`{name}` in member {n} of {len(states)} under vmap over {axes}"
            _assert_result(member, state.tensors[name], case.program.dtype, what)


@contextlib.contextmanager
def _described_on_failure(case: _Case, backend: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        shapes = ", ".join(f"{name} {shape}" for name, shape in case.state.shapes.items())
        error.add_note(
            f"check_program({case.seed}, {backend!r}), in {case.program.dtype} with x64={case.x64}:\n"
            f"{case.program.source}shapes: {shapes}"
        )
        raise


def check_program(
    seed: int,
    backend: str,
    derivatives: bool = True,
    *,
    second: bool = True,
    batches: bool = True,
    make: Callable[[int], Program] = random_program,
) -> None:
    """Fail, with the seed, source and shapes in a note, unless densor agrees with the interpreter.

    Values are always compared. `derivatives` adds a jvp and a gradient, and with `second` a second derivative,
    which takes most of the time. `batches` adds `vmap`. `make` generates the program.
    """
    case = _case(seed, make)
    with _described_on_failure(case, backend), jax.enable_x64(case.x64), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* spans both")  # The generator mixes sizes on purpose.
        function = _function(case.program, backend)
        _check_values(case, function)
        # The NaN of a read out of range has no derivative.
        if derivatives and case.floats(case.program.results) and "read" not in case.state.out_of_range:
            _check_derivatives(case, function, second)
        if batches:
            _check_batch(case, function)
