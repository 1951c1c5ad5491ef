"""The exceptions and the warning that densor raises."""


class DensorError(Exception):
    """The base of densor's errors."""


class ProgramError(DensorError):
    """A kernel's text, or the arguments given to it, were refused."""


class SolveError(DensorError):
    """A differential equation could not be solved, or its solution could not be differentiated."""


class DensorWarning(UserWarning):
    """The category of densor's warnings."""
