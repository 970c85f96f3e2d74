"""Operations that rearrange a tensor. Consumers read through a "Reshape", so most of those are never executed."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod

import numpy as np

from latentcbf.backends.lowering.nodes import Node, Shape, create_constant, create_indices, create_node


def strip_reshape(x: Node) -> Node:
    """Return the tensor of which `x` is a reshaped view, or else `x`."""
    return x.inputs[0] if x.operator == "Reshape" else x


def strip_leading_ones(shape: Shape) -> Shape:
    """Return `shape` without its leading axes of size 1, which do not affect broadcasting."""
    return next((shape[index:] for index, size in enumerate(shape) if size != 1), ())


def find_source_axis(x: Node, axis: int) -> tuple[Node, int]:
    """Return `strip_reshape(x)` and its axis that corresponds to `axis`. If it has none, return `x` and `axis`."""
    source, axis = strip_reshape(x), axis % len(x.shape)
    for index, size in enumerate(source.shape):
        if size == x.shape[axis] and prod(source.shape[:index]) == prod(x.shape[:axis]):
            return source, index
    return x, axis


def replace_size(shape: Shape, axis: int, size: int) -> Shape:
    """Return `shape` with `size` at the non-negative `axis`."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def reshape_tensor(x: Node, shape: Sequence[int]) -> Node:
    """Return `x` with `shape`, which has no entry of -1."""
    if (source := strip_reshape(x)).shape == tuple(shape):
        return source
    if source.is_constant:
        return create_constant(source.array.reshape(shape))
    return create_node("Reshape", [source, create_indices(shape)], shape)


def expand_tensor(x: Node, shape: Shape) -> Node:
    """Broadcast `x` to `shape`."""
    if x.size == prod(shape):
        return reshape_tensor(x, shape)
    if x.is_constant:
        return create_constant(np.broadcast_to(x.array, shape))
    if strip_leading_ones(strip_reshape(x).shape) == strip_leading_ones(x.shape):
        x = strip_reshape(x)
    target = strip_leading_ones(shape)
    return reshape_tensor(
        create_node("Expand", [x, create_indices(target)], np.broadcast_shapes(x.shape, target)), shape
    )


def transpose_tensor(x: Node, axes: Sequence[int]) -> Node:
    """Permute the axes of `x`, like `numpy.transpose`."""
    axes = [axis % len(x.shape) for axis in axes]
    if x.operator == "Transpose":
        return transpose_tensor(x.inputs[0], [x.attributes["perm"][axis] for axis in axes])
    shape, moved_axes = [x.shape[axis] for axis in axes], [axis for axis in axes if x.shape[axis] > 1]
    if moved_axes == sorted(moved_axes):
        return reshape_tensor(x, shape)
    if x.operator == "Reshape" and axes[0] == 0 and (1, *x.inputs[0].shape) == x.shape:
        return reshape_tensor(transpose_tensor(x.inputs[0], [axis - 1 for axis in axes[1:]]), shape)
    return create_node("Transpose", [x], shape, perm=axes)


def slice_tensor(x: Node, axis: int, start: int | None, stop: int | None, step: int = 1) -> Node:
    """Return the entries `start:stop:step` of `x` along `axis`."""
    indices = range(x.shape[axis])[start:stop:step]
    if len(indices) == x.shape[axis]:
        return x
    shape = replace_size(x.shape, axis % len(x.shape), len(indices))
    return reshape_tensor(_slice_source(*find_source_axis(x, axis), indices), shape)


def _slice_source(x: Node, axis: int, indices: range) -> Node:
    start, stop, step = indices.start, indices.stop, indices.step
    if x.is_constant:
        return create_constant(x.array.take(indices, axis))
    if x.operator == "Slice" and x.attributes["axis"] == axis:
        return _slice_source(x.inputs[0], axis, x.attributes["indices"][start:stop:step])
    if x.operator == "Concat" and x.attributes["axis"] == axis:
        bounds = pairwise(accumulate((part.shape[axis] for part in x.inputs), initial=0))
        for part, (part_start, part_stop) in zip(x.inputs, bounds, strict=True):
            if part_start <= start and stop <= part_stop:
                return slice_tensor(part, axis, start - part_start, stop - part_start, step)
    elif x.operator == "Concat":
        parts = [slice_tensor(part, axis, start, stop, step) for part in x.inputs]
        if all(part.operator in ("Concat", "Slice") for part in x.inputs) or not any(map(_is_slice, parts)):
            return concatenate_tensors(parts, x.attributes["axis"])
    return create_node("Slice", [x], replace_size(x.shape, axis, len(indices)), axis=axis, indices=indices)


def _is_slice(x: Node) -> bool:
    return strip_reshape(x).operator == "Slice"


def concatenate_tensors(parts: Sequence[Node], axis: int) -> Node:
    """Concatenate `parts` along `axis`, with the number of leading axes of size 1 that needs the fewest reshapes."""
    parts = [part for part in parts if part.size]
    if len(parts) == 1:
        return parts[0]
    axis %= len(parts[0].shape)
    shape = replace_size(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    counts = range(1 + axis - len(strip_leading_ones(shape[:axis])))
    variants = {count: [reshape_tensor(part, part.shape[count:]) for part in parts] for count in counts}
    count = min(variants, key=lambda count: sum(part.operator == "Reshape" for part in variants[count]))
    inputs: list[Node] = []
    for part in variants[count]:
        inputs += part.inputs if part.operator == "Concat" and part.attributes["axis"] == axis - count else [part]
    return reshape_tensor(create_node("Concat", inputs, shape[count:], axis=axis - count), shape)
