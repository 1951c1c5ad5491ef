"""`sample`: check the arguments, start the chains, and hand them to a driver."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, use_abstract_mesh

from densor._common.arguments import as_count, as_devices, as_key, check_callable
from densor._common.jax_compat import is_traced, is_tracing
from densor._common.pytrees import named_leaves
from densor.mcmc import finish, placement, start, traced
from densor.mcmc.adaptation import NONE, Adaptation, WindowAdaptation, tuning_from
from densor.mcmc.chain import Chain
from densor.mcmc.compiled import Compiled, is_x64, on_host
from densor.mcmc.density import Density
from densor.mcmc.dynamics import Point
from densor.mcmc.kernel import Kernel
from densor.mcmc.nuts import NUTS
from densor.mcmc.program import Program
from densor.mcmc.result import Run, Samples, complete
from densor.mcmc.schedule import Schedule
from densor.mcmc.space import as_values, make_space


def sample(
    log_prob: Callable[..., Any],
    init: Any,
    *,
    key: Array,
    args: tuple = (),
    num_draws: int = 1000,
    num_warmup: int = 400,
    num_chains: int = 4,
    kernel: Kernel = NUTS(),
    adaptation: Adaptation | None = WindowAdaptation(),
    constraints: Any = None,
    trace_fn: Callable[[Any, dict[str, Array]], Any] | None = None,
    progress: bool | None = None,
    thin: int = 1,
    init_per_chain: bool = False,
    devices: Sequence[Any] | int | None = None,
) -> Samples:
    """Draw from the density `exp(log_prob(position, *args))`, and warn if the draws cannot be trusted.

    `log_prob` and `trace_fn` are traced in every call, so they always see the present data, however they reach it.
    New data of the same shapes compiles nothing. It also works under `jit` and `vmap`, there without progress,
    checks of values, or warnings.

    Args:
        log_prob: A differentiable JAX function that returns a scalar. It need not be normalised.
        init: A position: any pytree of real arrays, in the constrained space. Each chain starts somewhere near it.
        key: A random key.
        args: Further arguments of `log_prob`.
        num_draws: The draws to keep from each chain.
        num_warmup: The draws to tune with, which are dropped.
        num_chains: How many chains to run. They share all the cores.
        kernel: `NUTS()` or `HMC(step_size, num_leapfrog_steps)`.
        adaptation: `WindowAdaptation()`, `SimpleStepSizeAdaptation(num_adaptation_steps)` or None.
        constraints: A tree prefix of `init`, such as `{"sigma": dn.mcmc.positive}`. None or a left-out key is free.
        trace_fn: `trace_fn(position, stats)` gives any pytree, which is collected for each kept draw.
        progress: Whether to show a bar. By default, in a terminal or a notebook.
        thin: Keep one draw in every `thin`, and so run that many times longer.
        init_per_chain: Whether each leaf of `init` has a first axis over the chains, which then start exactly there.
        devices: A list of devices for the chains, or a number of them. By default a small posterior runs on one CPU
            device, which has all the cores, and a large one on all accelerators if there are any.

    >>> import densor as dn
    >>> def log_prob(p):
    ...     return -p["x"] ** 2 / 2 - p["rate"]
    >>> r = sample(log_prob, {"x": 0, "rate": 1}, key=jax.random.key(0), constraints={"rate": dn.mcmc.positive})
    >>> r.draws["rate"].shape, round(r.summary()["rate", "mean"])
    ((4, 1000), 1)
    """
    check_callable("log_prob", log_prob)
    _check_kinds(args, kernel, adaptation, trace_fn)
    num_chains = as_count("num_chains", num_chains, 1)
    counts = as_count("num_warmup", num_warmup), as_count("num_draws", num_draws, 1), as_count("thin", thin, 1)
    adaptation = adaptation or NONE
    with jax.transfer_guard("allow"), jax.disable_jit(False):
        given = jax.tree.leaves((init, key, args, vars(kernel), vars(adaptation)))
        transformed = is_tracing() or any(map(is_traced, given))
        values = as_values("init", init)
        positions = _per_chain(init, values, num_chains) if init_per_chain else [values]
        space = make_space("init", init, positions[0], constraints)
        schedule = Schedule(Program(space, kernel, adaptation), *counts, not init_per_chain)
        words = jax.random.key_data(as_key(key))
        # On the host each chain runs on one device, so it is traced without the caller's mesh.
        with contextlib.nullcontext() if transformed else use_abstract_mesh(AbstractMesh((), ())):
            density = Density(log_prob, space, args)
            transformed = transformed or density.holds_tracers
            finisher = finish.Finisher(space, trace_fn, transformed)
        if transformed:
            starts = jnp.stack([space.unconstrain(each) for each in positions])
            x, rows = traced.run(schedule, density, starts if init_per_chain else starts[0], num_chains, words)
            return Samples(*finisher(x, finish.named_stats(rows, schedule.thin)), space)
    with on_host(is_x64()):
        whose = [f" of chain {n}" if init_per_chain else "" for n in range(len(positions))]
        for each, chain in zip(positions, whose, strict=True):
            start.check_values(space, each, chain)
        compiled = _compiled(schedule.program, density, devices, num_chains)
        points = [compiled[0].evaluate(space.unconstrain(each)) for each in positions]
        for point, chain in zip(points, whose, strict=True):
            start.check_point(density, point, compiled[0].evaluate, chain)
        chains = _chains(schedule, compiled[0], points, num_chains, np.asarray(words))
        return complete(Run(schedule, compiled, chains, finisher, progress))


def _compiled(program: Program, density: Density, devices: Any, num_chains: int) -> list[Compiled]:
    """The program on each device that will run a chain."""
    *preferred, last = placement.candidates(density.jaxpr) if devices is None else [as_devices(devices)]
    code, constants = density.split()
    for chosen in preferred:
        # The density may hold code for an accelerator only. Any other error is raised again by the last attempt.
        with contextlib.suppress(ValueError, RuntimeError):
            return [Compiled(program, code, constants, device) for device in chosen[:num_chains]]
    return [Compiled(program, code, constants, device) for device in last[:num_chains]]


def _chains(schedule: Schedule, compiled: Compiled, given: list[Point], count: int, words: np.ndarray) -> list[Chain]:
    program, points = schedule.program, list(given)
    for n in range(count if schedule.dispersed else 0):
        points.append(start.dispersed(compiled.evaluate, given[0], start.offsets(words, n, program.space)))
    metric = start.first_metric(program, np.stack([p.x for p in points]), np.stack([p.gradient for p in points]))
    tuning = tuning_from(program.kernel.step_size, program.space.dtype)
    return [Chain(n, words, point, tuning, metric) for n, point in enumerate(points[-count:])]


def _check_kinds(args: Any, kernel: Any, adaptation: Any, trace_fn: Any) -> None:
    if not isinstance(args, tuple | list):
        raise TypeError(f"`args` must be a tuple, not {type(args).__name__}. For one argument, write args=(data,).")
    if not isinstance(kernel, Kernel):
        raise TypeError(f"`kernel` must be NUTS() or HMC(step_size, num_leapfrog_steps), not {kernel!r}.")
    if not isinstance(adaptation, Adaptation | None):
        raise TypeError(
            f"`adaptation` must be WindowAdaptation(), SimpleStepSizeAdaptation(n) or None, not {adaptation!r}."
        )
    if trace_fn is not None:
        check_callable("trace_fn", trace_fn)


def _per_chain(init: Any, values: list[Any], num_chains: int) -> list[list[Any]]:
    for (name, _), value in zip(named_leaves("init", init), values, strict=True):
        if value.shape[:1] != (num_chains,):
            raise ValueError(
                f"`{name}` has shape {value.shape}, but with `init_per_chain` its first axis must be the {num_chains} "
                "of `num_chains`."
            )
    return [[value[n, ...] for value in values] for n in range(num_chains)]
