"""The multinomial No-U-Turn sampler (Hoffman and Gelman, 2014; Betancourt, 2017), as one loop over leapfrog steps.

The trajectory is kept like a binary counter: level k of a stack holds a finished span of 2^k points, and each new point
merges with as many levels as its number has trailing ones. When the count reaches a power of two the whole trajectory
has doubled, and a new direction is drawn.
"""

import dataclasses
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from densor._common.arguments import as_count, as_positive
from densor._common.control_flow import row, select, while_loop, with_row
from densor.mcmc.dynamics import Hamiltonian, Phase, Point, Stats, Transition, judge, uniform
from densor.mcmc.kernel import Kernel


class _Span(NamedTuple):
    """Momenta of consecutive points: at the end that was made first, at the other, and summed."""

    first: Array
    last: Array
    total: Array


class _Draw(NamedTuple):
    """One point drawn from several, and the log of their total weight."""

    point: Point
    energy: Array
    moved: Array
    log_weight: Array


class _Tree(NamedTuple):
    front: Phase  # the end that grows
    back: Phase
    step: Array  # its sign is the direction
    stack: _Span
    kept: _Draw  # from the trajectory before this doubling
    fresh: _Draw  # from this doubling
    size: Array
    acceptance: Array  # summed over the steps
    lightest: Array  # the least log weight
    diverged: Array
    stopped: Array


def _turns(left: _Span, right: _Span) -> Array:
    """The U-turn test of two adjoining spans: on their union, and on each with the other's nearest point."""
    tests = (
        (left.total + right.total, left.first, right.last),
        (left.total + right.first, left.first, right.first),
        (right.total + left.last, left.last, right.last),
    )
    least = jnp.min(jnp.sum(jnp.stack([total * end for total, *ends in tests for end in ends]), 1))
    return ~(least > 0)


def _merge(stack: _Span, number: Array, momentum: Array) -> tuple[_Span, Array, Array]:
    """The longest span that point `number` finishes, its level, and whether the last merge made a U-turn."""

    def going(carry: tuple[Array, Array, Array, Array]) -> Array:
        _, _, level, turned = carry
        return ((number >> level) & 1 == 1) & ~turned

    def merge(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        first, total, level, _ = carry
        left = _Span(*(row(x, level) for x in stack))
        return left.first, left.total + total, level + 1, _turns(left, _Span(first, momentum, total))

    first, total, level, turned = while_loop(going, merge, (momentum, momentum, jnp.int32(0), jnp.array(False)))
    return _Span(first, momentum, total), level, turned


def _log_add(a: Array, b: Array) -> Array:
    """NaN if both are -inf, which happens only in a doubling that has diverged and is dropped."""
    return jnp.maximum(a, b) + jnp.log1p(jnp.exp(-jnp.abs(a - b)))


def _goes_back(seed: Array, level: Array | int) -> Array:
    return (seed[2] >> jnp.asarray(level).astype(np.uint32)) & 1 == 1


def _grown(seed: Array, first_energy: Array, tree: _Tree, front: Phase) -> _Tree:
    energy, size = front.energy, tree.size + 1
    diverged, log_weight = judge(first_energy, energy)
    span, level, turned = _merge(tree.stack, tree.size, front.momentum)

    # Within a doubling each point is drawn by its weight. The doubling as a whole is favoured over what came before.
    total = _log_add(tree.fresh.log_weight, log_weight)
    chance = uniform(seed, 2 * size + np.arange(2, dtype=np.int32), energy.dtype)
    new = _Draw(front.point, energy, tree.fresh.moved, total)
    fresh = select(chance[0] < jnp.exp(log_weight - total), new, tree.fresh._replace(log_weight=total))
    doubled = ((size >> level) == 1) & ~diverged
    replaces = doubled & (chance[1] < jnp.exp(total - tree.kept.log_weight))
    kept = select(replaces, fresh, tree.kept)._replace(
        log_weight=jnp.where(doubled, _log_add(tree.kept.log_weight, total), tree.kept.log_weight)
    )

    stopped = diverged | turned
    reverses = doubled & ~stopped & _goes_back(seed, level)
    span = select(reverses, _Span(span.last, span.first, span.total), span)
    front, back = select(reverses, (tree.back, front), (front, tree.back))
    return _Tree(
        front=front,
        back=back,
        step=jnp.where(reverses, -tree.step, tree.step),
        stack=jax.tree.map(lambda xs, x: with_row(xs, level, x), tree.stack, span),
        kept=kept,
        fresh=fresh._replace(log_weight=jnp.where(doubled, -jnp.inf, total)),
        size=size,
        acceptance=tree.acceptance + jnp.exp(jnp.minimum(log_weight, 0)),
        lightest=jnp.minimum(tree.lightest, log_weight),
        diverged=diverged,
        stopped=stopped,
    )


@final
@dataclasses.dataclass(frozen=True)
class NUTS(Kernel):
    """Doubles each trajectory until it turns back, at most `max_tree_depth` times. Adaptation starts at `step_size`.

    >>> def log_prob(x):
    ...     return -jnp.sum(x**2) / 2
    >>> nuts = NUTS(step_size=0.8)
    >>> def draw(state, key):
    ...     state, stats = nuts.step(log_prob, state, key)
    ...     return state, state.position
    >>> _, draws = jax.lax.scan(draw, nuts.init(log_prob, jnp.zeros(3)), jax.random.split(jax.random.key(0), 100))
    >>> draws.shape
    (100, 3)
    """

    step_size: float = dataclasses.field(default=0.5, compare=False)  # the compiled code takes it as an argument
    max_tree_depth: int = 10

    def __post_init__(self) -> None:
        object.__setattr__(self, "step_size", as_positive("step_size", self.step_size))
        if as_count("max_tree_depth", self.max_tree_depth, 1) > 20:
            raise ValueError(f"`max_tree_depth` must be at most 20, not {self.max_tree_depth}.")

    @property
    def most_steps(self) -> int:
        return 2**self.max_tree_depth - 1

    def transition(
        self, system: Hamiltonian, point: Point, momentum: Array, seed: Array, step: Array, limit: Any
    ) -> Transition:
        start = system.start(point, momentum)
        energy, zero = start.energy, jnp.zeros_like(step)
        levels = jnp.broadcast_to(momentum, (self.max_tree_depth + 1, *momentum.shape))
        tree = _Tree(
            front=start,
            back=start,
            step=jnp.where(_goes_back(seed, 0), -step, step),
            stack=_Span(levels, levels, levels),
            kept=_Draw(point, energy, jnp.array(False), zero),
            fresh=_Draw(point, energy, jnp.array(True), zero - jnp.inf),
            size=jnp.int32(1),
            acceptance=zero,
            lightest=zero,
            diverged=jnp.array(False),
            stopped=jnp.array(False),
        )

        def grow(tree: _Tree) -> _Tree:
            grown = system.fuse(_grown) if system.fuse else _grown
            return grown(seed, energy, tree, system.leapfrog(tree.front, tree.step))

        tree = while_loop(lambda tree: (tree.size <= limit) & ~tree.stopped, grow, tree)
        kept, steps = tree.kept, tree.size - 1
        rate = tree.acceptance / steps.astype(step.dtype)
        stats = Stats(kept.moved, tree.diverged, steps, step, kept.energy, kept.point.log_prob, rate, -tree.lightest)
        return Transition(kept.point, stats, tree.front.point)
