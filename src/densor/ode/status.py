"""How a solve ended, and the evidence for it."""

import enum
from typing import NamedTuple

from jax import Array


class Status(enum.IntEnum):
    """How a solve ended. `SUCCESS` and `EVENT` are ok."""

    SUCCESS = 0
    EVENT = 1
    NONFINITE = 2
    BLOW_UP = 3
    STIFF = 4
    DISCONTINUOUS = 5
    PRECISION = 6
    NEWTON = 7
    MIN_STEP = 8
    MAX_STEPS = 9


# Phases of the loop that are never the result.
RUNNING, STUCK = -1, -2


class Cause(enum.IntEnum):
    """What was seen. Several causes share a status."""

    NONE = 0
    BAD_TIME = enum.auto()
    BAD_SAVES = enum.auto()
    BAD_SETTING = enum.auto()
    BAD_GROUP = enum.auto()
    BAD_STATE = enum.auto()
    BAD_FIELD = enum.auto()
    BAD_FIELD_AHEAD = enum.auto()
    BAD_STAGE = enum.auto()
    BAD_EVENT = enum.auto()
    BLOW_UP = enum.auto()
    STIFF = enum.auto()
    KINK = enum.auto()
    JUMP = enum.auto()
    SINGULAR = enum.auto()
    TIME = enum.auto()
    ENDLESS = enum.auto()
    TOLERANCE = enum.auto()
    STRAYED = enum.auto()
    NEWTON = enum.auto()


STATUS_OF = {cause: Status.NONFINITE for cause in Cause if cause.name.startswith("BAD")} | {
    Cause.NONE: Status.SUCCESS,
    Cause.BLOW_UP: Status.BLOW_UP,
    Cause.STIFF: Status.STIFF,
    Cause.NEWTON: Status.NEWTON,
    **dict.fromkeys((Cause.KINK, Cause.JUMP, Cause.SINGULAR), Status.DISCONTINUOUS),
    **dict.fromkeys((Cause.TIME, Cause.ENDLESS, Cause.TOLERANCE, Cause.STRAYED), Status.PRECISION),
}


class Evidence(NamedTuple):
    cause: Array
    component: Array  # of the flat state
    value: Array  # of that component
    measure: Array  # what it is depends on the cause


class Report(NamedTuple):
    """All that an explanation needs. Times are the user's."""

    status: Array
    evidence: Evidence
    t: Array
    t0: Array
    t1: Array
    recent: Array  # the last step sizes tried, oldest first
    accepted: Array
    rejected: Array
    evaluations: Array
