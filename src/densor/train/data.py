"""The three kinds of data, as runs of batches stacked along a new first axis."""

import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from densor._common.arguments import as_array, as_count
from densor._common.pytrees import in_native_byte_order, is_array, is_key, named_leaves
from densor.train.devices import place, split_along
from densor.train.shares import Split, check_divides, check_shares, common_size
from densor.train.step import MOST_STEPS

_BUFFER_BYTES = 1 << 22
_SHUFFLED_ROWS = 1 << 14  # small data is shuffled for many epochs at once
_HASHED_BYTES = 1 << 28  # of each array, which bounds the work for a huge memory map to about a second
_NOT_A_BATCH = "Let `loss_fn` close over what is the same for all rows."


@dataclasses.dataclass(frozen=True)
class Chunk:
    """`count` batches, padded to a fixed number so that nothing recompiles, and what stopped there being more."""

    batches: Any
    count: int
    error: BaseException | None = None


class Fingerprint(NamedTuple):
    """Identifies the data of a run, so that a checkpoint is not resumed with other data by mistake.

    Attributes:
        of: "arrays" if it was taken of the data as a whole, or "first batch" for a function or an iterable.
        digest: A SHA-256 of the arrays' names, shapes and values.
    """

    of: str
    digest: str


def _digest(tree: Any) -> str:
    """Values count as JAX will see them, so byte order, memory layout and precision that JAX drops do not matter.

    Of an array larger than `_HASHED_BYTES`, only evenly spaced rows are read.
    """
    digest = hashlib.sha256()
    for name, leaf in named_leaves("", tree):
        array = np.atleast_1d(leaf)
        dtype = jax.dtypes.canonicalize_dtype(in_native_byte_order(array[:0]).dtype)
        digest.update(f"{name} {dtype} {array.shape}".encode())
        size = max(array.size * dtype.itemsize, 1)
        rows = array[:: math.ceil(size / _HASHED_BYTES)]
        for part in np.array_split(rows, math.ceil(min(size, _HASHED_BYTES) / _BUFFER_BYTES)):
            digest.update(part.astype(dtype).tobytes())
    return digest.hexdigest()


class Source:
    stride = 1  # how far one step moves the position
    arrays: Any = None  # all of the data, unless it is a stream

    def __init__(self, mesh: Mesh):
        self.mesh = mesh

    @functools.cached_property
    def fingerprint(self) -> Fingerprint | None:
        """A stream has None until it has given its first batch, which a resumed function is not asked for."""
        return Fingerprint("arrays", _digest(self.arrays))

    def seek(self, step: int, position: int, key: Array) -> None:
        """Go to where a run with this key was before `step`."""

    def take(self, count: int, hurried: Callable[[], bool]) -> Chunk:
        """The next batches: at most `count`, and fewer once `hurried()`."""
        raise NotImplementedError

    def _placed(self, batches: Any) -> Any:
        return jax.tree.map(lambda x: place(in_native_byte_order(x), split_along(self.mesh, 1)), batches)


def _capacity(batch_bytes: int) -> int:
    return min(max(_BUFFER_BYTES // max(batch_bytes, 1), 1), MOST_STEPS)


class _Whole(Source):
    """All the rows in every step."""

    def __init__(self, mesh: Mesh, arrays: Any):
        super().__init__(mesh)
        self.arrays = arrays
        self.batches = self._placed(jax.tree.map(lambda x: x[None], arrays))

    def take(self, count: int, hurried: Callable[[], bool]) -> Chunk:
        return Chunk(self.batches, min(count, MOST_STEPS))


class _Shuffled(Source):
    """Batches cut from an endless stream of epochs, each in its own order. No row is dropped."""

    def __init__(self, mesh: Mesh, arrays: Any, rows: int, batch_size: int):
        super().__init__(mesh)
        self.arrays, self.rows, self.stride = arrays, rows, batch_size
        self.capacity = _capacity(sum(x.nbytes for x in jax.tree.leaves(arrays)) // rows * batch_size)

    def seek(self, step: int, position: int, key: Array) -> None:
        self.seed = np.asarray(jax.random.key_data(key)).tolist()
        self.epochs = max(_SHUFFLED_ROWS // self.rows, 1)
        self.block, offset = divmod(position, self.epochs * self.rows)
        self.order = self._next_block()[offset:]

    def _next_block(self) -> np.ndarray:
        # NumPy promises that RandomState's streams never change, so a checkpoint resumes alike in any version.
        random = np.random.RandomState([*self.seed, self.block])
        self.block += 1
        if self.epochs == 1:
            return random.permutation(self.rows)
        return random.random_sample((self.epochs, self.rows)).argsort().ravel()

    def take(self, count: int, hurried: Callable[[], bool]) -> Chunk:
        count = min(count, self.capacity)
        needed = count * self.stride
        blocks = math.ceil((needed - len(self.order)) / (self.epochs * self.rows))
        if blocks > 0:
            self.order = np.concatenate([self.order, *(self._next_block() for _ in range(blocks))])
        rows = np.zeros((self.capacity, self.stride), np.intp)
        rows.ravel()[:needed], self.order = self.order[:needed], self.order[needed:]
        return Chunk(self._placed(jax.tree.map(lambda x: _gather(x, rows), self.arrays)), count)


def _gather(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`take` is the faster, but would first copy all of a view such as `table[:, :-1]`."""
    return array.take(rows, axis=0) if array.flags.c_contiguous and array.flags.aligned else array[rows]


class _Stream(Source):
    """Batches that the user makes. A batch of a new shape starts a new chunk."""

    def __init__(self, mesh: Mesh, data: Callable[[int], Any] | Iterable[Any], batch_size: int | None):
        super().__init__(mesh)
        self.data, self.batch_size = data, batch_size
        self.fingerprint = None
        self.held: list[Any] = []

    def seek(self, step: int, position: int, key: Array) -> None:
        if callable(self.data):
            self.batches: Iterator[Any] = map(self._noted, itertools.count(step), map(self.data, itertools.count(step)))
        else:
            self.batches = itertools.islice(map(self._noted, itertools.count(), _epochs(self.data)), step, None)

    def _noted(self, step: int, batch: Any) -> Any:
        if step == 0:
            batch = _on_host("batch", batch)
            self.fingerprint = Fingerprint(
                "first batch", _digest(jax.tree.map(lambda x: x if is_array(x) else None, batch))
            )
        return batch

    def take(self, count: int, hurried: Callable[[], bool]) -> Chunk:
        buffer = None
        try:
            while buffer is None or (buffer.count < min(count, buffer.capacity) and not hurried()):
                batch = self.held.pop() if self.held else _on_host("batch", next(self.batches))
                if buffer is None:
                    self._check(batch)
                    buffer = _Buffer(batch)
                elif not buffer.add(batch):
                    self.held.append(batch)
                    break
        except (Exception, KeyboardInterrupt) as error:  # the batches before it still deserve their steps
            return Chunk(buffer and self._placed(buffer.stacked()), buffer.count if buffer else 0, error)
        return Chunk(self._placed(buffer.stacked()), buffer.count)

    def _check(self, batch: Any) -> None:
        splits = _splits("batch", batch)
        check_shares(splits, self.mesh.size, _NOT_A_BATCH)
        if splits and self.batch_size not in (None, len(splits[0].leaf)):
            raise ValueError(
                f"`batch_size` is {self.batch_size}, but {splits[0].describe()}. Only arrays are rebatched."
            )
        self.batch_size = None  # a last batch may be smaller


class _Buffer:
    """Copies of batches of one type, since a loader may reuse its memory."""

    def __init__(self, batch: Any):
        self.structure: Any
        leaves, self.structure = jax.tree.flatten(batch)
        self.capacity, self.count = _capacity(sum(x.nbytes for x in leaves)), 0
        self.arrays = [np.zeros((self.capacity, *x.shape), x.dtype) for x in leaves]
        self.add(batch)

    def add(self, batch: Any) -> bool:
        leaves, structure = jax.tree.flatten(batch)
        pairs = list(zip(self.arrays, leaves, strict=False))
        if self.structure != structure or any(
            not is_array(x) or x.shape != xs.shape[1:] or x.dtype != xs.dtype for xs, x in pairs
        ):
            return False
        for xs, x in pairs:
            xs[self.count] = x
        self.count += 1
        return True

    def stacked(self) -> Any:
        return jax.tree.unflatten(self.structure, self.arrays)


def _on_host(root: str, tree: Any) -> Any:
    """NumPy arrays are kept in their own byte order until they are batched, since they may be huge memory maps."""

    def convert(path: tuple, leaf: Any) -> Any:
        if is_key(leaf):
            raise TypeError("`data` holds a random key. Use the key that `loss_fn` is given, or pass its key_data.")
        if type(leaf) in (np.ndarray, np.memmap) and leaf.dtype != object:
            return np.asarray(leaf)
        return np.asarray(as_array(root + jax.tree_util.keystr(path), leaf)) if hasattr(leaf, "__array__") else leaf

    return jax.tree.map_with_path(convert, tree)


def _splits(root: str, tree: Any) -> list[Split]:
    splits = [Split(*each) for each in named_leaves(root, tree)]
    for name, leaf, _ in splits:
        if isinstance(leaf, np.ndarray) and not is_array(leaf):
            raise TypeError(f"`{name}` must hold numbers, not {leaf.dtype}.")
    return splits


def _epochs(data: Iterable[Any]) -> Iterator[Any]:
    """The batches of `data`. An iterator ends; anything else starts again, unless it is empty."""
    while True:
        empty = True
        for batch in data:
            empty = False
            yield batch
        if empty:
            return


def is_stream(data: Any) -> bool:
    """Whether `data` yields batches, and is no tree of arrays."""
    return isinstance(data, Iterable) and not hasattr(data, "__array__") and jax.tree_util.all_leaves([data])


def as_source(data: Any, batch_size: int | None, mesh: Mesh) -> Source:
    if batch_size is not None:
        batch_size = as_count("batch_size", batch_size, 1)
        check_divides(f"`batch_size` is {batch_size}", batch_size, mesh.size)
    if callable(data) or is_stream(data):
        return _Stream(mesh, data, batch_size)
    arrays = _on_host("data", data)
    splits = _splits("data", arrays)
    if batch_size is None or not splits:
        check_shares(splits, mesh.size, _NOT_A_BATCH)
        return _Whole(mesh, arrays)
    rows = common_size(splits, _NOT_A_BATCH)
    if batch_size > rows:
        shape = splits[0].leaf.shape
        stacked = len(shape) > 1 and rows * shape[1] >= batch_size
        hint = f" Rows lie along axis 0 of its shape {shape}: if that is (chain, draw, ...), merge the two." * stacked
        raise ValueError(f"`batch_size` is {batch_size}, but {splits[0].describe()} only.{hint}")
    return _Shuffled(mesh, arrays, rows, batch_size)
