"""Checking that arrays can be shared equally among devices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from densor._common.errors import ParallelError
from densor._common.pytrees import is_array


class Split(NamedTuple):
    name: str
    leaf: Any
    axis: int = 0

    def describe(self) -> str:
        size = self.leaf.shape[self.axis]
        return f"`{self.name}` has {size} " + ("rows" if self.axis == 0 else f"entries along axis {self.axis}")


def common_size(splits: Sequence[Split], instead: str) -> int:
    """The one size of all the split axes. `instead` says what to do with a leaf that is no batch."""
    for name, leaf, axis in splits:
        if not is_array(leaf) or leaf.ndim == 0:
            what = (
                "a scalar" if is_array(leaf) or isinstance(leaf, int | float | complex) else f"a {type(leaf).__name__}"
            )
            raise ParallelError(f"`{name}` is {what}, where a batch is expected to split among the devices. {instead}")
        if not -leaf.ndim <= axis < leaf.ndim:
            raise ParallelError(f"`{name}` has shape {leaf.shape}, so it has no axis {axis} to split. {instead}")
    sizes = [leaf.shape[axis] for _, leaf, axis in splits]
    for split, size in zip(splits, sizes, strict=True):
        if size != sizes[0]:
            raise ParallelError(
                f"{split.describe()}, but {splits[0].describe()}. The leaves of a batch must agree in size: give "
                f"both {sizes[0]}, or both {size}. {instead}"
            )
    return sizes[0]


def check_divides(subject: str, size: int, devices: int) -> None:
    if size and size % devices == 0:
        return
    below = size // devices * devices
    sizes = f"{below} or {below + devices}" if below else str(devices)
    counts = [str(n) for n in range(1, devices) if size and size % n == 0]
    fewer = f", or set `devices` to {' or '.join(counts[-3:])}" if counts else ""
    raise ParallelError(
        f"{subject}, which {devices} devices cannot share equally. Use a multiple of {devices}, such as {sizes}{fewer}."
    )


def check_shares(splits: Sequence[Split], devices: int, instead: str) -> None:
    if splits:
        size = common_size(splits, instead)
        check_divides(splits[0].describe(), size, devices)
