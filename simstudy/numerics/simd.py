"""A SIMD type for numba, so that a kernel written for one problem solves `LANE_COUNT` at once.

numba vectorises neither `exp` nor short inner loops. A `SimdVector` holds one number for each
problem, and a `SimdPointer` addresses consecutive vectors. Nothing checks a pointer's bounds.
"""

import ctypes
import math
from typing import Any, Protocol, Self

import numpy as np

from simstudy.core.arrays import FloatArray, IntArray
from simstudy.numerics.jit import compile_subroutine

LANE_COUNT = 16
SimdVector = float
CACHE_LINE_BYTES = 64
_KERNEL_ONLY = "Only a kernel can call this function, which simd_lowering.py defines."


class SimdPointer(Protocol):
    def __getitem__(self, index: int) -> SimdVector: ...
    def __setitem__(self, index: int, value: SimdVector) -> None: ...
    def __add__(self, offset: int) -> Self: ...


def allocate_vectors(*shape: int) -> FloatArray:
    """Return zeros of shape (*shape, LANE_COUNT), aligned to a cache line."""
    size = math.prod(shape) * LANE_COUNT
    memory = np.zeros(size + CACHE_LINE_BYTES // 8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % CACHE_LINE_BYTES // 8
    return memory[start : start + size].reshape(*shape, LANE_COUNT)


def allocate_scratch(vector_count: int) -> FloatArray:
    """Return zeros in which `to_aligned_pointer` addresses `vector_count` vectors."""
    return np.zeros((vector_count + 1) * LANE_COUNT)


def pad_lanes(array: FloatArray) -> FloatArray:
    """Return a contiguous copy whose last axis has zeros appended, up to whole vectors."""
    length = array.shape[-1]
    padded = np.zeros((*array.shape[:-1], length + -length % LANE_COUNT))
    padded[..., :length] = array
    return padded


def pack_blocks(arrays: list[FloatArray]) -> FloatArray:
    """Stack arrays of shape (rows, problems) as (blocks, all rows, lanes), padded with zeros."""
    full_count, remainder = divmod(arrays[0].shape[1], LANE_COUNT)
    blocks = allocate_vectors(full_count + (remainder > 0), sum(map(len, arrays)))
    start, split = 0, full_count * LANE_COUNT
    for array in arrays:
        target = blocks[:, start : start + len(array)].swapaxes(0, 1)
        target[:, :full_count] = array[:, :split].reshape(len(array), full_count, LANE_COUNT)
        target[:, full_count:, :remainder] = array[:, None, split:]
        start += len(array)
    return blocks


def select_lanes(blocks: FloatArray, problem_indices: IntArray) -> FloatArray:
    """Return the result of `pack_blocks` for only the problems at `problem_indices`."""
    block_index, lane = np.divmod(problem_indices, LANE_COUNT)
    return pack_blocks([blocks[block_index, :, lane].T])


def unpack_blocks(blocks: FloatArray, problem_count: int) -> FloatArray:
    """Rearrange (blocks, ..., lanes) as (problems, ...), without the padding."""
    return np.moveaxis(blocks, -1, 1).reshape(-1, *blocks.shape[1:-1])[:problem_count]


def to_pointer(array: FloatArray) -> SimdPointer:
    """Address a contiguous array."""
    raise NotImplementedError(_KERNEL_ONLY)


def to_aligned_pointer(array: FloatArray) -> SimdPointer:
    """Address the first cache line that starts within a result of `allocate_scratch`."""
    raise NotImplementedError(_KERNEL_ONLY)


def split_memory(fields: type, array: FloatArray) -> Any:
    """Build a named tuple whose fields address the leading slices of a contiguous array."""
    raise NotImplementedError(_KERNEL_ONLY)


def broadcast(value: float) -> SimdVector:
    raise NotImplementedError(_KERNEL_ONLY)


def select_max(a: SimdVector, b: SimdVector) -> SimdVector:
    raise NotImplementedError(_KERNEL_ONLY)


def sum_lanes(vector: SimdVector) -> float:
    raise NotImplementedError(_KERNEL_ONLY)


@compile_subroutine
def fill_zeros(target: SimdPointer, count: int) -> None:
    for index in range(count):
        target[index] = 0.0


@compile_subroutine
def rescale(target: SimdPointer, scale: SimdVector, count: int) -> None:
    for index in range(count):
        target[index] *= scale


@compile_subroutine
def add_scaled(target: SimdPointer, scale: SimdVector, source: SimdPointer, count: int) -> None:
    for index in range(count):
        target[index] += scale * source[index]


@compile_subroutine
def sum_products(a: SimdPointer, b: SimdPointer, count: int) -> SimdVector:
    total = broadcast(0.0)
    for index in range(count):
        total += a[index] * b[index]
    return total


@compile_subroutine
def sum_triple_products(a: SimdPointer, b: SimdPointer, c: SimdPointer, count: int) -> SimdVector:
    total = broadcast(0.0)
    for index in range(count):
        total += a[index] * b[index] * c[index]
    return total


@compile_subroutine
def get_packed_index(row: int, column: int) -> int:
    """Return the index of an entry of a symmetric matrix whose lower triangle is packed by rows.

    ``get_packed_index(size, 0)`` is the length of the whole triangle.
    """
    major, minor = (row, column) if row > column else (column, row)
    return (major * (major + 1) >> 1) + minor
