"""The interface between the back ends and the code that chooses among them."""

from typing import Protocol

from jax import Array


class Route(Protocol):
    """One comprehension together with a back end's plan for computing it."""

    @property
    def scratch_bytes(self) -> int:
        """The temporary memory that `run` needs."""

    def run(self, auxiliary: bool, *operands: Array) -> list[Array]:
        """Return a list that holds the output.

        With `auxiliary`, the list has a second array. For a logsumexp that is the correction (see `primitive.bind`).
        For an argmin or an argmax it is the extreme term, and the position is then `NO_POSITION` where there is a tie.
        For a "softmax" it holds the shifts and for a "smallest" the labels, and callers always ask for those two.
        """

    def describe(self) -> list[str]:
        """Return the lines that `explain` shows: the back end, any reason for a fallback, and the schedule."""
