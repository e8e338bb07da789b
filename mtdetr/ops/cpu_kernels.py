"""Deformable attention's CPU kernels: numba functions that torch's thread pool calls on a range of tasks.

Each kernel is given a table of int64: the sizes S and Q, then the addresses of its contiguous tensors. No two tasks
write to the same place, so the result does not depend on how they are shared between threads.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from numba import types

from mtdetr.ops.arguments import Variant
from mtdetr.ops.vectors import add_scaled, dot, load, on_stack, pointer, store, zeros
from mtdetr.startup import starting_up

_SIGNATURE = types.void(types.int64, types.int64, types.CPointer(types.int64))
# How features are stored, and the type that is computed in.
_TYPES = {
    torch.bfloat16: (np.uint16, np.float32),
    torch.float32: (np.float32, np.float32),
    torch.float64: (np.float64, np.float64),
}

# A pixel's index, its weight in the interpolation, and that weight's derivative with respect to the position.
_Neighbour = tuple[Any, Any, Any]


@numba.njit(forceinline=True)
def _neighbours(location: Any, size: Any, real: Any) -> tuple[_Neighbour, _Neighbour]:
    """The two pixels around a normalised location along one axis. One outside the map becomes pixel 0, weightless.

    It only chooses between floats, so that a loop around it vectorises.
    """
    zero, one, size = real(0), real(1), real(size)
    position = location * size - real(0.5)
    position = position if position > real(-2) else real(-2)  # NaN fails the comparison and so lands outside
    position = position if position < size + one else size + one
    first = np.floor(position)
    second, fraction = first + one, position - first
    has_first = one if (first >= zero) & (first < size) else zero
    has_second = one if (second >= zero) & (second < size) else zero
    return (
        (np.int32(first * has_first), (one - fraction) * has_first, -has_first),
        (np.int32(second * has_second), fraction * has_second, has_second),
    )


@cache
def forward(variant: Variant) -> Any:
    """The forward kernel. A task is one query of one image."""
    dtype, heads, channels, levels, points = variant
    stored, real = _TYPES[dtype]
    samples = heads * levels * points
    corners = 4 * samples

    def kernel(begin: int, end: int, table: Any) -> None:
        tokens, queries, shapes, value = table[0], table[1], pointer(table[2], np.int64), pointer(table[3], stored)
        offsets, weights, references = pointer(table[4], real), pointer(table[5], real), pointer(table[6], real)
        output = pointer(table[7], stored)

        heights, widths, starts = on_stack(real, samples), on_stack(real, samples), on_stack(np.int32, samples)
        xs, ys = on_stack(real, samples), on_stack(real, samples)
        pixels, shares = on_stack(np.int32, corners), on_stack(real, corners)
        start = 0
        for level in range(levels):
            for head in range(heads):
                for point in range(points):
                    sample = (head * levels + level) * points + point
                    heights[sample], widths[sample], starts[sample] = shapes[2 * level], shapes[2 * level + 1], start
            start += shapes[2 * level] * shapes[2 * level + 1]

        for query in range(begin, end):
            first = query * samples
            for level in range(levels):
                box = (query * levels + level) * 4
                x, y, x_scale, y_scale = references[box], references[box + 1], references[box + 2], references[box + 3]
                for head in range(heads):
                    for point in range(points):
                        sample = (head * levels + level) * points + point
                        xs[sample] = x + offsets[2 * (first + sample)] * x_scale
                        ys[sample] = y + offsets[2 * (first + sample) + 1] * y_scale

            # Where all the corners are is found first, several samples to an instruction.
            for sample in range(samples):
                (left, left_share, _), (right, right_share, _) = _neighbours(xs[sample], widths[sample], real)
                (top, top_share, _), (bottom, bottom_share, _) = _neighbours(ys[sample], heights[sample], real)
                width, weight = np.int32(widths[sample]), weights[first + sample]
                upper, lower = starts[sample] + top * width, starts[sample] + bottom * width
                a, b, c, d = sample, sample + samples, sample + 2 * samples, sample + 3 * samples
                pixels[a], pixels[b], pixels[c], pixels[d] = upper + left, upper + right, lower + left, lower + right
                shares[a], shares[b] = weight * top_share * left_share, weight * top_share * right_share
                shares[c], shares[d] = weight * bottom_share * left_share, weight * bottom_share * right_share

            for head in range(heads):
                origin = query // queries * tokens * heads + head
                lefts = rights = zeros(real, channels)  # two sums, because each addition waits for the one before
                for sample in range(head * levels * points, (head + 1) * levels * points):
                    for a in (sample, sample + 2 * samples):
                        b = a + samples
                        lefts = add_scaled(lefts, shares[a], load(value, origin + pixels[a] * heads, channels))
                        rights = add_scaled(rights, shares[b], load(value, origin + pixels[b] * heads, channels))
                store(output, query * heads + head, add_scaled(lefts, real(1), rights))

    return _compile(kernel, "forward", variant)


@cache
def backward(variant: Variant) -> Any:
    """The backward kernel. A task is one head of one image, which owns its slice of the value gradient."""
    dtype, heads, channels, levels, points = variant
    stored, real = _TYPES[dtype]

    def kernel(begin: int, end: int, table: Any) -> None:
        tokens, queries, shapes, value = table[0], table[1], pointer(table[2], np.int64), pointer(table[3], stored)
        offsets, weights, references = pointer(table[4], real), pointer(table[5], real), pointer(table[6], real)
        grad_output, grad_value = pointer(table[7], stored), pointer(table[8], stored)
        grad_offsets, grad_logits = pointer(table[9], real), pointer(table[10], real)
        grad_references, sums = pointer(table[11], real), pointer(table[12], real)
        # Every task of this range sums into the first one's rows of the scratch space, which therefore stay in cache.
        scratch = begin * tokens

        for task in range(begin, end):
            image, head = task // heads, task % heads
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
                        columns = _neighbours(references[box] + offset_x * references[box + 2], width, real)
                        lines = _neighbours(references[box + 1] + offset_y * references[box + 3], height, real)

                        # The interpolated feature, and its slopes along x and y.
                        feature = slope_x = slope_y = zeros(real, channels)
                        for line, y_weight, y_slope in lines:
                            for column, x_weight, x_slope in columns:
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

    return _compile(kernel, "backward", variant)


@starting_up()
def _compile(kernel: Callable[[int, int, Any], None], name: str, variant: Variant) -> Any:
    # numba names its cache files after the function; variants that shared a name could overwrite each other's code
    # when two processes compile at once.
    kernel.__qualname__ = "_".join(str(part).removeprefix("torch.") for part in (name, *variant))
    try:
        return numba.cfunc(_SIGNATURE, error_model="numpy", cache=True)(kernel)
    except (RuntimeError, OSError):  # there is nowhere to write the cache
        return numba.cfunc(_SIGNATURE, error_model="numpy")(kernel)
