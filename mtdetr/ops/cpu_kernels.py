"""Deformable attention's CPU kernels: numba functions that torch's thread pool calls on a range of tasks.

Each kernel is given a table of int64: the sizes S, Q, H, L and P, then the addresses of its contiguous tensors. No two
tasks write to the same place, so the result does not depend on how they are shared between threads.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
from numba import types

from mtdetr.ops.vectors import add_scaled, dot, load, pointer, store, zeros

_SIGNATURE = types.void(types.int64, types.int64, types.CPointer(types.int64))
# How `value` is stored, and the type that is computed in.
_TYPES = {
    "bfloat16": (np.uint16, np.float32),
    "float32": (np.float32, np.float32),
    "float64": (np.float64, np.float64),
}


@numba.njit(forceinline=True)
def _neighbours(location: Any, size: int, real: Any) -> tuple[int, int, Any, Any, Any, Any]:
    """Along one axis: the two pixels around a normalised location, their weights, and 1 for each that is in the map.

    The pixels are clamped into the map, so they can be read without a branch.
    """
    position = location * real(size) - real(0.5)
    position = position if position > real(-2) else real(-2)  # NaN fails the comparison and so lands outside
    position = position if position < real(size + 1) else real(size + 1)
    below = np.floor(position)
    first, fraction = int(below), position - below
    first_inside, second_inside = real((first >= 0) & (first < size)), real((first >= -1) & (first < size - 1))
    return (
        min(max(first, 0), size - 1),
        min(max(first + 1, 0), size - 1),
        (real(1) - fraction) * first_inside,
        fraction * second_inside,
        first_inside,
        second_inside,
    )


@cache
def forward(dtype: str, channels: int) -> Any:
    """The forward kernel. A task is one query of one image."""
    stored, real = _TYPES[dtype]

    def kernel(begin: int, end: int, table: Any) -> None:
        tokens, queries, heads, levels, points = table[0], table[1], table[2], table[3], table[4]
        shapes, value = pointer(table[5], np.int64), pointer(table[6], stored)
        offsets, weights, references = pointer(table[7], real), pointer(table[8], real), pointer(table[9], real)
        output = pointer(table[10], stored)

        for query in range(begin, end):
            image = query // queries
            for head in range(heads):
                row = query * heads + head
                total = zeros(real, channels)
                start = image * tokens
                for level in range(levels):
                    height, width = shapes[2 * level], shapes[2 * level + 1]
                    box = (query * levels + level) * 4
                    for point in range(points):
                        sample = (row * levels + level) * points + point
                        x = references[box] + offsets[2 * sample] * references[box + 2]
                        y = references[box + 1] + offsets[2 * sample + 1] * references[box + 3]
                        left, right, left_weight, right_weight, _, _ = _neighbours(x, width, real)
                        top, bottom, top_weight, bottom_weight, _, _ = _neighbours(y, height, real)
                        for line, line_weight in ((top, top_weight), (bottom, bottom_weight)):
                            first = start + line * width
                            on_left = load(value, (first + left) * heads + head, channels)
                            on_right = load(value, (first + right) * heads + head, channels)
                            total = add_scaled(total, weights[sample] * line_weight * left_weight, on_left)
                            total = add_scaled(total, weights[sample] * line_weight * right_weight, on_right)
                    start += height * width
                store(output, row, total)

    return _compile(kernel, f"forward_{dtype}_{channels}")


@cache
def backward(dtype: str, channels: int) -> Any:
    """The backward kernel. A task is one head of one image, which owns its slice of the value gradient."""
    stored, real = _TYPES[dtype]

    def kernel(begin: int, end: int, table: Any) -> None:
        tokens, queries, heads, levels, points = table[0], table[1], table[2], table[3], table[4]
        shapes, value = pointer(table[5], np.int64), pointer(table[6], stored)
        offsets, weights, references = pointer(table[7], real), pointer(table[8], real), pointer(table[9], real)
        grad_output, grad_value = pointer(table[10], stored), pointer(table[11], stored)
        grad_offsets, grad_logits = pointer(table[12], real), pointer(table[13], real)
        grad_references, sums = pointer(table[14], real), pointer(table[15], real)

        for task in range(begin, end):
            image, head = task // heads, task % heads
            # Every task of this range sums into the first one's scratch rows, which therefore stay in cache.
            scratch = begin * tokens
            for token in range(tokens):
                store(sums, scratch + token, zeros(real, channels))

            for query in range(image * queries, (image + 1) * queries):
                row = query * heads + head
                gradient = load(grad_output, row, channels)
                start, mean = 0, real(0)
                for level in range(levels):
                    height, width = shapes[2 * level], shapes[2 * level + 1]
                    box = (query * levels + level) * 4
                    grad_box = (real(0), real(0), real(0), real(0))
                    for point in range(points):
                        sample = (row * levels + level) * points + point
                        weight, offset_x, offset_y = weights[sample], offsets[2 * sample], offsets[2 * sample + 1]
                        x = references[box] + offset_x * references[box + 2]
                        y = references[box + 1] + offset_y * references[box + 3]
                        left, right, left_weight, right_weight, left_inside, right_inside = _neighbours(x, width, real)
                        top, bottom, top_weight, bottom_weight, top_inside, bottom_inside = _neighbours(y, height, real)

                        # The interpolated feature, and its slopes along x and y.
                        feature = slope_x = slope_y = zeros(real, channels)
                        for line, y_weight, y_slope in ((top, top_weight, -top_inside), (bottom, bottom_weight, bottom_inside)):
                            for column, x_weight, x_slope in ((left, left_weight, -left_inside), (right, right_weight, right_inside)):
                                token = start + line * width + column
                                corner = load(value, (image * tokens + token) * heads + head, channels)
                                feature = add_scaled(feature, y_weight * x_weight, corner)
                                slope_x = add_scaled(slope_x, y_weight * x_slope, corner)
                                slope_y = add_scaled(slope_y, y_slope * x_weight, corner)
                                so_far = load(sums, scratch + token, channels)
                                store(sums, scratch + token, add_scaled(so_far, weight * y_weight * x_weight, gradient))

                        grad_logits[sample] = dot(gradient, feature)
                        mean += weight * grad_logits[sample]
                        grad_x = weight * real(width) * dot(gradient, slope_x)
                        grad_y = weight * real(height) * dot(gradient, slope_y)
                        grad_offsets[2 * sample] = grad_x * references[box + 2]
                        grad_offsets[2 * sample + 1] = grad_y * references[box + 3]
                        grad_box = (
                            grad_box[0] + grad_x,
                            grad_box[1] + grad_y,
                            grad_box[2] + grad_x * offset_x,
                            grad_box[3] + grad_y * offset_y,
                        )
                    for side in range(4):
                        grad_references[(row * levels + level) * 4 + side] = grad_box[side]
                    start += height * width
                for sample in range(row * levels * points, (row + 1) * levels * points):  # back through the softmax
                    grad_logits[sample] = weights[sample] * (grad_logits[sample] - mean)

            for token in range(tokens):
                store(grad_value, (image * tokens + token) * heads + head, load(sums, scratch + token, channels))

    return _compile(kernel, f"backward_{dtype}_{channels}")


def _compile(kernel: Callable[[int, int, Any], None], name: str) -> Any:
    # numba names its cache files after the function; variants that shared a name could overwrite each other's code
    # when two processes compile at once.
    kernel.__qualname__ = name
    try:
        return numba.cfunc(_SIGNATURE, error_model="numpy", cache=True)(kernel)
    except (RuntimeError, OSError):  # there is nowhere to write the cache
        return numba.cfunc(_SIGNATURE, error_model="numpy")(kernel)
