"""The tangent of each elementwise operation, with respect to each of its arguments.

A rule takes the tangent `t` of one argument, the result `y` and the arguments. It may use only operations
that every back end has, so that a derivative runs where its function does and sees the same terms.
"""

import math
from collections.abc import Callable

from densor.kernels.ir import expr
from densor.kernels.ir.expr import Node, apply, select

Rule = Callable[..., Node]


def _extreme(t: Node, y: Node, a: Node, b: Node) -> Node:
    """Equal arguments of `min` or `max` share the tangent, and a losing one has no part in it."""
    half = select(a.eq(b), expr.const(0.5, t.dtype), 1)
    return select(a.eq(y) | apply("ne", y, y), t * half, 0)


def _logaddexp(t: Node, y: Node, a: Node, b: Node) -> Node:
    return select(~a.eq(-math.inf), t * apply("sigmoid", a - b), 0)


def _pow_base(t: Node, y: Node, a: Node, b: Node) -> Node:
    return select(~(b.eq(0) & a.eq(0)), t * (b * apply("pow", a, b - 1)), 0)


def _pow_exponent(t: Node, y: Node, a: Node, b: Node) -> Node:
    return select(~a.eq(0), t * (y * apply("log", a)), 0)


def _tanh(t: Node, y: Node, a: Node) -> Node:
    # Unlike 1 - y^2, this keeps its relative accuracy in the tails.
    return t * (apply("sigmoid", a * 2) * apply("sigmoid", a * -2) * 4)


PARTIALS: dict[str, tuple[Rule | None, ...]] = {
    "add": (lambda t, *_: t, lambda t, *_: t),
    "sub": (lambda t, *_: t, lambda t, *_: -t),
    "neg": (lambda t, *_: -t,),
    "mul": (lambda t, y, a, b: t * b, lambda t, y, a, b: t * a),
    "div": (lambda t, y, a, b: t / b, lambda t, y, a, b: -t * (y / b)),
    "min": (_extreme, lambda t, y, a, b: _extreme(t, y, b, a)),
    "max": (_extreme, lambda t, y, a, b: _extreme(t, y, b, a)),
    "abs": (lambda t, y, a: select(a >= 0, t, -t),),
    "sqrt": (lambda t, y, a: t * (0.5 / y),),
    "exp": (lambda t, y, a: t * y,),
    "expm1": (lambda t, y, a: t * apply("exp", a),),
    "log": (lambda t, y, a: t / a,),
    "log1p": (lambda t, y, a: t / (a + 1),),
    "tanh": (_tanh,),
    "sin": (lambda t, y, a: t * apply("cos", a),),
    "cos": (lambda t, y, a: -t * apply("sin", a),),
    "erf": (lambda t, y, a: t * (apply("exp", -(a * a)) * (2 / math.sqrt(math.pi))),),
    "sigmoid": (lambda t, y, a: t * (y * apply("sigmoid", -a)),),
    "logaddexp": (_logaddexp, lambda t, y, a, b: _logaddexp(t, y, b, a)),
    "pow": (_pow_base, _pow_exponent),
    # share(term, out) is exp(term - out) for a term of a logsumexp, and 0 where that would be NaN.
    "share": (lambda t, y, *_: t * y, lambda t, y, *_: -t * y),
    "cast": (lambda t, y, a: expr.cast(t, y.dtype),),
    "floor": (None,),
    "ceil": (None,),
    "trunc": (None,),
    "stop": (None,),
}
