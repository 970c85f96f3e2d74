"""Elementwise operations, reductions and linear layers. A constant scale or offset is folded into adjacent weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx.helper import np_dtype_to_tensor_dtype

from latentcbf.backends.lowering.layout import (
    expand_tensor,
    find_source_axis,
    replace_size,
    reshape_tensor,
    strip_leading_ones,
    strip_reshape,
)
from latentcbf.backends.lowering.nodes import Node, create_constant, create_indices, create_node

IDENTITY_ELEMENTS = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "And": True, "Or": False}  # as the second operand
COMMUTATIVE_OPERATORS = ("Add", "Mul", "And", "Or")
MIN_DOT_PRODUCT_SIZE = 1024  # elements; for fewer, a matrix product starts more slowly than two other operations


def cast_tensor(x: Node | float, dtype: DTypeLike) -> Node:
    """Return the tensor or scalar `x` as a tensor of `dtype`."""
    if not isinstance(x, Node):
        return create_constant(x, dtype)
    if x.dtype == dtype:
        return x
    if x.is_constant:
        return create_constant(x.array, dtype)
    source = strip_reshape(x)
    cast = create_node("Cast", [source], source.shape, dtype, to=np_dtype_to_tensor_dtype(np.dtype(dtype)))
    return reshape_tensor(cast, x.shape)


def apply_elementwise(operator: str, *operands: Node, dtype: DTypeLike | None = None, **attributes: Any) -> Node:
    """Return the broadcasting `operator` of `operands`. The default `dtype` is that of the last operand."""
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    if operator in COMMUTATIVE_OPERATORS and operands[0].is_constant:
        operands = operands[::-1]
    if operator == "Where" and operands[0].is_constant and len(np.unique(operands[0].array)) == 1:
        return expand_tensor(operands[1 if operands[0].array.all() else 2], shape)
    if operator in IDENTITY_ELEMENTS and operands[1].is_constant:
        if (operands[1].array == IDENTITY_ELEMENTS[operator]).all():
            return expand_tensor(operands[0], shape)
        if operands[0].shape == shape and (folded := _fold_into_output(operator, *operands)):
            return folded
        if merged := _merge_constants(operator, *operands):
            return expand_tensor(merged, shape)
    if operator == "Clip" and _is_clipped(*operands):
        return operands[0]
    if operator == "Min" and operands[0].shape == shape and (clipped := _fuse_clip(*operands)):
        return clipped
    inputs = _select_sources(operands)
    input_shape = np.broadcast_shapes(*(x.shape for x in inputs))
    return reshape_tensor(create_node(operator, inputs, input_shape, dtype or inputs[-1].dtype, **attributes), shape)


def _merge_constants(operator: str, x: Node, operand: Node) -> Node | None:
    """Return `operator` of `x` and `operand` as one operation, if both it and `x` apply an offset, or both a scale."""
    inner, size = strip_reshape(x), x.shape[-1] if x.shape else 1
    if x.dtype.kind != "f" or inner.shape[-1:] != x.shape[-1:]:
        return None
    first, second = get_affine_coefficients(inner, size), _compute_affine_coefficients(operator, operand, size)
    is_offset = operator in ("Add", "Sub")
    if not first or not second or is_offset != (inner.operator in ("Add", "Sub")):
        return None
    constant = create_constant(first[1] + second[1] if is_offset else first[0] * second[0], x.dtype)
    return apply_elementwise("Add" if is_offset else "Mul", reshape_tensor(inner.inputs[0], x.shape), constant)


def _is_clipped(x: Node, *limits: Node) -> bool:
    return (source := strip_reshape(x)).operator == "Clip" and source.inputs[1:] == limits


def _fuse_clip(x: Node, high: Node) -> Node | None:
    """Return min(`x`, `high`) as one operation, if `x` is a maximum and both limits are uniform constants."""
    if (source := strip_reshape(x)).operator != "Max" or source.inputs[0].size != x.size:
        return None
    limits = [np.unique(limit.array) for limit in (source.inputs[1], high) if limit.is_constant]
    if [*map(len, limits)] != [1, 1]:
        return None
    return reshape_tensor(apply_elementwise("Clip", source.inputs[0], *map(create_constant, np.ravel(limits))), x.shape)


def _select_sources(operands: Sequence[Node]) -> list[Node]:
    """Return tensors that broadcast to the same elements as `operands`, with as few reshapes as possible."""
    sources = [*map(strip_reshape, operands)]
    shapes = {strip_leading_ones(x.shape) for x in operands if x.size > 1}
    source_shapes = {strip_leading_ones(x.shape) for x in sources if x.size > 1 and not x.is_constant}
    if len(shapes) == len(source_shapes) == 1:
        shape = source_shapes.pop()
        return [reshape_tensor(x, shape if x.size > 1 else ()) if x.is_constant else x for x in sources]
    return [
        reshape_tensor(x, strip_leading_ones(x.shape))
        if x.is_constant
        else source
        if strip_leading_ones(source.shape) == strip_leading_ones(x.shape)
        else x
        for x, source in zip(operands, sources, strict=True)
    ]


def reduce_tensor(operator: str, x: Node, axis: int) -> Node:
    """Return the reduction `operator` of `x` along `axis`, which is kept with size 1."""
    if x.shape[axis] == 1:
        return x
    shape = replace_size(x.shape, axis % len(x.shape), 1)
    if operator == "ReduceSum" and shape[-1] != x.shape[-1] and (products := _fuse_dot_product(x)):
        return reshape_tensor(products, shape)
    source, source_axis = find_source_axis(x, axis)
    result = create_node(operator, [source, create_indices([source_axis])], replace_size(source.shape, source_axis, 1))
    return reshape_tensor(result, shape)


def _fuse_dot_product(x: Node) -> Node | None:
    """Return the sums of the rows of `x` as one operation, if `x` is the product of a matrix and one long row."""
    product, size = strip_reshape(x), x.shape[-1]
    if product.operator != "Mul" or size < MIN_DOT_PRODUCT_SIZE or x.dtype != np.float32:
        return None
    matrix, row = product.inputs
    if matrix.size != x.size or row.size != size or product.shape[len(product.shape) - len(row.shape) :] != row.shape:
        return None
    inputs = reshape_tensor(row, (1, size)), reshape_tensor(matrix, (x.size // size, size))
    return create_node("DotProduct", inputs, (1, x.size // size))


def apply_linear(x: Node, weight: np.ndarray, bias: np.ndarray | float = 0) -> Node:
    """Return `x` (..., I) @ `weight` (I, O) + `bias` (O,)."""
    (input_size, output_size), source = weight.shape, strip_reshape(x)
    weight, shape = weight.astype(np.float64), (*x.shape[:-1], output_size)
    if source.shape[-1:] == (input_size,):
        if affine := get_affine_coefficients(source, input_size):
            scale, offset = affine
            inner = reshape_tensor(source.inputs[0], x.shape)
            return apply_linear(inner, scale[:, None] * weight, bias + offset @ weight)
        if source.operator == "Gemm":
            inner, inner_weight, inner_bias = source.inputs
            if inner_weight.shape[0] * output_size <= inner_weight.size + weight.size:
                merged = apply_linear(inner, inner_weight.array @ weight, bias + inner_bias.array @ weight)
                return reshape_tensor(merged, shape)
    rows = reshape_tensor(x, (x.size // input_size, input_size))
    parameters = create_constant(weight, x.dtype), create_constant(bias + np.zeros(output_size), x.dtype)
    return reshape_tensor(create_node("Gemm", [rows, *parameters], (rows.shape[0], output_size)), shape)


def get_affine_coefficients(x: Node, size: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the scale and the offset (`size`,) that give `x` from its first input along the last axis, or None."""
    is_binary = len(x.inputs) == 2 and x.inputs[0].size == x.size
    return _compute_affine_coefficients(x.operator, x.inputs[1], size) if is_binary else None


def _compute_affine_coefficients(operator: str, operand: Node, size: int) -> tuple[np.ndarray, np.ndarray] | None:
    if operator not in ("Add", "Sub", "Mul", "Div") or not operand.is_constant:
        return None
    if strip_leading_ones(operand.shape) not in ((), (size,)):
        return None
    values, ones, zeros = operand.array.ravel() * np.ones(size), np.ones(size), np.zeros(size)
    if not np.isfinite(values).all() or (operator == "Div" and not values.all()):
        return None
    if operator in ("Add", "Sub"):
        return ones, values if operator == "Add" else -values
    return values if operator == "Mul" else 1 / values, zeros


def _fold_into_output(operator: str, x: Node, operand: Node) -> Node | None:
    """Return `operator` of `x` and the constant `operand` as one linear layer, if `x` is columns of such a layer."""
    layer, columns = strip_reshape(x), slice(None)
    width = layer.shape[-1] if layer.shape else 1
    if layer.operator == "Slice" and layer.attributes["axis"] == 1:
        layer, columns = layer.inputs[0], layer.attributes["indices"]
    if layer.operator != "Gemm" or (operand.size > 1 and x.shape[-1] != width):
        return None
    if not (affine := _compute_affine_coefficients(operator, operand, width)):
        return None
    (scale, offset), (rows, weight, bias) = affine, layer.inputs
    folded = apply_linear(rows, scale * weight.array[:, columns], scale * bias.array[columns] + offset)
    return reshape_tensor(folded, x.shape)
