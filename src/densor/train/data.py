"""The sources of batches for `fit`, and the fingerprint that identifies a run's data.

A source turns the user's `data` into *chunks*: consecutive batches, stacked along a new first axis and placed on the
devices, for one compiled call. There are three kinds of source. Arrays without a batch size are one batch that every
step uses. Arrays with a batch size are shuffled. A function or an iterable is a *stream*, whose batches the user makes.
"""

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
from densor._common.pytrees import PyTree, in_native_byte_order, is_array, is_key, named_leaves
from densor.train.sharding import BatchLeaf, check_divisible, check_splittable, common_size, place
from densor.train.step import MAX_STEPS_PER_CALL

# The most bytes in a chunk of several batches, chosen by hand. Larger chunks need fewer calls, but even a chunk with
# few batches is padded to its full capacity and copied to the devices.
_CHUNK_BYTES = 1 << 22
# Small data is shuffled for as many epochs at once as fit in this many rows, which saves seeding a generator for every
# epoch. The value was chosen by hand. It determines the order of the rows, which a resumed run must reproduce, so it is
# part of the checkpoint format.
_SHUFFLED_ROWS = 1 << 14
# The most bytes of each array that a fingerprint covers, which bounds the work for a huge memory map to about a second.
# This value is part of the checkpoint format too.
_HASHED_BYTES = 1 << 28
_CLOSURE_ADVICE = "Let `loss_fn` close over what is the same for all rows."


class Chunk(NamedTuple):
    """The batches for one compiled call.

    Attributes:
        batches: The batches, stacked along axis 0 and padded to a fixed number so that nothing recompiles. Arrays with
            no batch size give one batch for all the steps. None if a stream ended or failed before it gave a batch.
        length: The number of steps to take with these batches.
        error: The exception that a stream raised after these batches, if any. `StopIteration` means that it ran out.
    """

    batches: PyTree
    length: int
    error: BaseException | None = None


class Fingerprint(NamedTuple):
    """A hash of a run's data, so that a checkpoint is not resumed with other data by mistake.

    The field names are part of the checkpoint format.

    Attributes:
        of: What was hashed: "arrays" for the data as a whole, or "first batch" for a stream.
        digest: A SHA-256 of the arrays' names, types, shapes and values.
    """

    of: str
    digest: str


def _digest(tree: PyTree) -> str:
    """Return a SHA-256 of the names, types, shapes and values of the arrays in `tree`.

    Values are hashed as JAX will see them, so byte order, memory layout and precision that JAX drops do not matter. Of
    an array larger than `_HASHED_BYTES`, only evenly spaced rows are read.
    """
    digest = hashlib.sha256()
    for name, leaf in named_leaves("", tree):
        array = np.atleast_1d(leaf)
        dtype = jax.dtypes.canonicalize_dtype(in_native_byte_order(array[:0]).dtype)
        digest.update(f"{name} {dtype} {array.shape}".encode())
        size = max(array.size * dtype.itemsize, 1)
        rows = array[:: math.ceil(size / _HASHED_BYTES)]
        for part in np.array_split(rows, math.ceil(min(size, _HASHED_BYTES) / _CHUNK_BYTES)):
            digest.update(part.astype(dtype).tobytes())
    return digest.hexdigest()


class Source:
    """The base class of the sources of batches. Call `seek` once, and then `take` for each chunk.

    Attributes:
        stride: What one step adds to the position in the data, which a checkpoint records. It is the batch size for
            shuffled arrays, and otherwise 1.
        arrays: All of the data, or None for a stream.
    """

    stride = 1

    def __init__(self, mesh: Mesh, arrays: PyTree = None):
        self.mesh = mesh
        self.arrays = arrays

    @functools.cached_property
    def fingerprint(self) -> Fingerprint | None:
        """The data's fingerprint. For a stream it is None until the stream has given the batch of step 0.

        A run that resumes part-way never calls a data function for step 0, so the fingerprint then stays None.
        """
        return Fingerprint("arrays", _digest(self.arrays))

    def seek(self, step: int, position: int, key: Array) -> None:
        """Move to where a run with this `key` was after `step` steps.

        `position` is the sum of `stride` over those steps. For shuffled arrays, that is the number of rows used so far.
        """

    def take(self, count: int, should_stop: Callable[[], bool]) -> Chunk:
        """Return a chunk for at most `count` steps. A stream stops reading early once `should_stop()` is true."""
        raise NotImplementedError

    def _place(self, batches: PyTree) -> PyTree:
        """Put stacked batches on the devices, with the rows of each batch split among them."""
        return jax.tree.map(lambda x: place(in_native_byte_order(x), self.mesh, axis=1), batches)


def _capacity(batch_bytes: int) -> int:
    """Return how many batches of this size a chunk holds."""
    return min(max(_CHUNK_BYTES // max(batch_bytes, 1), 1), MAX_STEPS_PER_CALL)


class _FullBatch(Source):
    """A source that gives all the rows in every step. Its chunk holds one batch, which the device loop repeats."""

    def __init__(self, mesh: Mesh, arrays: PyTree):
        super().__init__(mesh, arrays)
        self.batches = self._place(jax.tree.map(lambda x: x[None], arrays))

    def take(self, count: int, should_stop: Callable[[], bool]) -> Chunk:
        return Chunk(self.batches, min(count, MAX_STEPS_PER_CALL))


class _Shuffled(Source):
    """A source that cuts batches from an endless sequence of epochs, each in its own order. No row is dropped.

    The order is made in *blocks* of one or more epochs. Each block is seeded by the run's key and the block's number,
    so `seek` can go to any position without making the earlier blocks.
    """

    def __init__(self, mesh: Mesh, arrays: PyTree, num_rows: int, batch_size: int):
        super().__init__(mesh, arrays)
        self.num_rows = num_rows
        self.stride = batch_size
        self.capacity = _capacity(sum(x.nbytes for x in jax.tree.leaves(arrays)) // num_rows * batch_size)

    def seek(self, step: int, position: int, key: Array) -> None:
        self.seed = np.asarray(jax.random.key_data(key)).tolist()
        self.epochs_per_block = max(_SHUFFLED_ROWS // self.num_rows, 1)
        self.block, offset = divmod(position, self.epochs_per_block * self.num_rows)
        self.order = self._next_block()[offset:]  # These are the indices of the next rows to use, in order.

    def _next_block(self) -> np.ndarray:
        # NumPy promises that RandomState's streams never change, so a checkpoint resumes alike in any version.
        random = np.random.RandomState([*self.seed, self.block])
        self.block += 1
        if self.epochs_per_block == 1:
            return random.permutation(self.num_rows)
        return random.random_sample((self.epochs_per_block, self.num_rows)).argsort().ravel()

    def take(self, count: int, should_stop: Callable[[], bool]) -> Chunk:
        count = min(count, self.capacity)
        needed = count * self.stride
        blocks = math.ceil((needed - len(self.order)) / (self.epochs_per_block * self.num_rows))
        if blocks > 0:
            self.order = np.concatenate([self.order, *(self._next_block() for _ in range(blocks))])
        rows = np.zeros((self.capacity, self.stride), np.intp)  # Batches after `count` repeat row 0, as padding.
        rows.ravel()[:needed] = self.order[:needed]
        self.order = self.order[needed:]
        return Chunk(self._place(jax.tree.map(lambda x: _gather(x, rows), self.arrays)), count)


def _gather(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `array[rows]`. NumPy's `take` is faster, but first copies all of a view such as `table[:, :-1]`."""
    return array.take(rows, axis=0) if array.flags.c_contiguous and array.flags.aligned else array[rows]


class _Stream(Source):
    """A source whose batches come from a function or an iterable. A batch of a new shape starts a new chunk."""

    def __init__(self, mesh: Mesh, data: Callable[[int], PyTree] | Iterable[PyTree], batch_size: int | None):
        super().__init__(mesh)
        self.data, self.batch_size = data, batch_size
        self.fingerprint = None
        self.pending: list[PyTree] = []  # This holds a batch that was read but did not fit the previous chunk.

    def seek(self, step: int, position: int, key: Array) -> None:
        """Start a function at `step`, or wind an iterable forward past its first `step` batches."""
        first = step if callable(self.data) else 0
        batches = map(self.data, itertools.count(first)) if callable(self.data) else _repeat(self.data)
        self.batches = itertools.islice(map(self._hash_first, itertools.count(first), batches), step - first, None)

    def _hash_first(self, step: int, batch: PyTree) -> PyTree:
        """Return `batch`, after taking the fingerprint if it is the batch of step 0."""
        if step == 0:
            batch = _on_host("batch", batch)
            arrays = jax.tree.map(lambda x: x if is_array(x) else None, batch)
            self.fingerprint = Fingerprint("first batch", _digest(arrays))
        return batch

    def take(self, count: int, should_stop: Callable[[], bool]) -> Chunk:
        buffer = None
        try:
            while buffer is None or (buffer.count < min(count, buffer.capacity) and not should_stop()):
                batch = self.pending.pop() if self.pending else _on_host("batch", next(self.batches))
                if buffer is None:
                    self._check(batch)
                    buffer = _Buffer(batch)
                elif not buffer.add(batch):
                    self.pending.append(batch)
                    break
        except (Exception, KeyboardInterrupt) as error:  # The batches that came before the error are still used.
            return Chunk(self._place(buffer.stacked()), buffer.count, error) if buffer else Chunk(None, 0, error)
        return Chunk(self._place(buffer.stacked()), buffer.count)

    def _check(self, batch: PyTree) -> None:
        """Raise unless `batch` can be split among the devices. This run's first batch must match `batch_size`."""
        leaves = _batch_leaves("batch", batch)
        check_splittable(leaves, self.mesh.size, _CLOSURE_ADVICE)
        if leaves and self.batch_size not in (None, len(leaves[0].value)):
            raise ValueError(
                f"`batch_size` is {self.batch_size}, but {leaves[0].describe()}. Only arrays are rebatched."
            )
        self.batch_size = None  # Later batches may be smaller, as an epoch's last one often is.


class _Buffer:
    """A chunk that is being filled on the host. Each batch is copied in, since a data loader may reuse its memory."""

    def __init__(self, batch: PyTree):
        self.structure: Any
        leaves, self.structure = jax.tree.flatten(batch)
        self.capacity = _capacity(sum(x.nbytes for x in leaves))
        self.count = 0
        self.arrays = [np.zeros((self.capacity, *x.shape), x.dtype) for x in leaves]
        self.add(batch)

    def add(self, batch: PyTree) -> bool:
        """Append `batch` if it has the first batch's structure, shapes and types. Return whether it was appended."""
        leaves, structure = jax.tree.flatten(batch)
        pairs = list(zip(self.arrays, leaves, strict=False))
        arrays_fit = all(is_array(x) and x.shape == xs.shape[1:] and x.dtype == xs.dtype for xs, x in pairs)
        if self.structure != structure or not arrays_fit:
            return False
        for xs, x in pairs:
            xs[self.count] = x
        self.count += 1
        return True

    def stacked(self) -> PyTree:
        return jax.tree.unflatten(self.structure, self.arrays)


def _on_host(root: str, tree: PyTree) -> PyTree:
    """Convert the array-like leaves of `tree` to NumPy arrays. Errors name a leaf by its path from `root`.

    NumPy arrays keep their own byte order until they are batched, since converting a huge memory map would load it all.
    """

    def convert(path: tuple, leaf: PyTree) -> PyTree:
        if is_key(leaf):
            raise TypeError("`data` holds a random key. Use the key that `loss_fn` is given, or pass its key_data.")
        if type(leaf) in (np.ndarray, np.memmap) and leaf.dtype != object:
            return np.asarray(leaf)
        return np.asarray(as_array(root + jax.tree_util.keystr(path), leaf)) if hasattr(leaf, "__array__") else leaf

    return jax.tree.map_with_path(convert, tree)


def _batch_leaves(root: str, tree: PyTree) -> list[BatchLeaf]:
    """Return the named leaves of `tree`, and raise `TypeError` for an array that does not hold numbers."""
    leaves = [BatchLeaf(name, leaf) for name, leaf in named_leaves(root, tree)]
    for name, leaf, _ in leaves:
        if isinstance(leaf, np.ndarray) and not is_array(leaf):
            raise TypeError(f"`{name}` must hold numbers, not {leaf.dtype}.")
    return leaves


def _repeat(data: Iterable[PyTree]) -> Iterator[PyTree]:
    """Yield the batches of `data` over and over, until a pass is empty. An iterator is empty after one pass."""
    while True:
        empty = True
        for batch in data:
            empty = False
            yield batch
        if empty:
            return


def is_stream(data: PyTree) -> bool:
    """Return whether `data` is an iterable of batches, and not an array or a pytree of arrays such as a list.

    The other kind of stream, a function, gives False.
    """
    return isinstance(data, Iterable) and not hasattr(data, "__array__") and jax.tree_util.all_leaves([data])


def as_source(data: PyTree, batch_size: int | None, mesh: Mesh) -> Source:
    """Check the `data` and `batch_size` that `fit` was given, and return the source for them."""
    if batch_size is not None:
        batch_size = as_count("batch_size", batch_size, 1)
        check_divisible(f"`batch_size` is {batch_size}", batch_size, mesh.size)
    if callable(data) or is_stream(data):
        return _Stream(mesh, data, batch_size)
    arrays = _on_host("data", data)
    leaves = _batch_leaves("data", arrays)
    if batch_size is None or not leaves:
        check_splittable(leaves, mesh.size, _CLOSURE_ADVICE)
        return _FullBatch(mesh, arrays)
    rows = common_size(leaves, _CLOSURE_ADVICE)
    if batch_size > rows:
        shape = leaves[0].value.shape
        message = f"`batch_size` is {batch_size}, but {leaves[0].describe()} only."
        if len(shape) > 1 and rows * shape[1] >= batch_size:
            message += f" Rows lie along axis 0 of its shape {shape}: if that is (chain, draw, ...), merge the two."
        raise ValueError(message)
    return _Shuffled(mesh, arrays, rows, batch_size)
