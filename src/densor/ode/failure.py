"""Raising `SolveError`."""

from typing import TypeVar

from densor._common.errors import SolveError
from densor._common.raising import raise_if, warn_if
from densor.ode.messages import Subject, explain
from densor.ode.status import Report, Status

Tree = TypeVar("Tree")


def _error(report: Report, subject: Subject) -> SolveError:
    return SolveError(explain(report, subject))


def raise_if_failed(results: Tree, report: Report, subject: Subject, throw: bool | str) -> Tree:
    return (warn_if if throw == "warn" else raise_if)(report.status > Status.EVENT, results, _error, report, subject)
