"""The lowering of each ATen operator. A function takes the result's type, and then the operator's arguments."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from math import prod, sqrt
from typing import Any, NamedTuple

import numpy as np

from latentcbf.backends.lowering.arithmetic import (
    apply_elementwise,
    apply_linear,
    cast_tensor,
    get_affine_coefficients,
    reduce_tensor,
)
from latentcbf.backends.lowering.layout import (
    concatenate_tensors,
    expand_tensor,
    find_source_axis,
    replace_size,
    reshape_tensor,
    slice_tensor,
    strip_reshape,
    transpose_tensor,
)
from latentcbf.backends.lowering.nodes import Node, Shape, create_constant, create_node, select_output

Operand = Node | float


class TensorType(NamedTuple):
    """The type of an operator's result, or of the first of its results."""

    shape: Shape
    dtype: np.dtype


def lower_elementwise(operator: str, result: TensorType, *operands: Operand) -> Node:
    return apply_elementwise(operator, *(cast_tensor(x, result.dtype) for x in operands))


def lower_comparison(operator: str, result: TensorType, *operands: Operand) -> Node:
    is_float = any(x.dtype.kind == "f" if isinstance(x, Node) else isinstance(x, float) for x in operands)
    inputs = (cast_tensor(x, np.float32 if is_float else np.int64) for x in operands)
    return apply_elementwise(operator, *inputs, dtype=bool)


def lower_where(result: TensorType, condition: Node, *operands: Operand) -> Node:
    dtype = np.uint8 if result.dtype == bool else result.dtype  # ONNX Runtime has no boolean kernel
    return cast_tensor(apply_elementwise("Where", condition, *(cast_tensor(x, dtype) for x in operands)), result.dtype)


def lower_clamp(result: TensorType, x: Node, low: float | None = None, high: float | None = None) -> Node:
    limits = np.iinfo(result.dtype) if result.dtype.kind == "i" else None
    low = low if low is not None else limits.min if limits else -np.inf
    high = high if high is not None else limits.max if limits else np.inf
    return lower_elementwise("Clip", result, x, low, high)


def lower_power(result: TensorType, x: Node, exponent: float) -> Node:
    return lower_elementwise("Mul", result, x, x) if exponent == 2 else lower_elementwise("Pow", result, x, exponent)


def lower_gelu(result: TensorType, x: Node) -> Node:
    error_function = apply_elementwise("Erf", lower_elementwise("Div", result, x, sqrt(2)))
    gate = lower_elementwise("Mul", result, lower_elementwise("Add", result, error_function, 1), 0.5)
    return apply_elementwise("Mul", x, gate)


def lower_reduction(
    operator: str, result: TensorType, x: Node, dim: Sequence[int] | None = None, keepdim: bool = False
) -> Node:
    x = cast_tensor(x, result.dtype)
    for axis in dim or range(len(x.shape)):
        x = reduce_tensor(operator, x, axis)
    return reshape_tensor(x, result.shape)


def lower_norm(result: TensorType, x: Node, order: float = 2, dim: Sequence[int] | None = None, *_: Any) -> Node:
    if order != 2:
        raise NotImplementedError(f"the order of a norm must be 2, got {order}")
    squares = apply_elementwise("Mul", x, x)  # ReduceL2 is not vectorised
    return apply_elementwise("Sqrt", lower_reduction("ReduceSum", result, squares, dim))


def lower_index_reduction(operator: str, result: TensorType, x: Node, dim: int, keepdim: bool = False) -> Node:
    source, axis = find_source_axis(x, dim)
    indices = create_node(operator, [source], replace_size(source.shape, axis, 1), np.int64, axis=axis)
    return reshape_tensor(indices, result.shape)


def lower_transpose(result: TensorType, x: Node, first_axis: int, second_axis: int) -> Node:
    axes = [*range(len(x.shape))]
    axes[first_axis], axes[second_axis] = axes[second_axis], axes[first_axis]
    return transpose_tensor(x, axes)


def lower_slice(result: TensorType, x: Node, dim: int = 0, start: Any = None, stop: Any = None, step: int = 1) -> Node:
    return slice_tensor(x, dim, start, stop, step)


def lower_select(result: TensorType, x: Node, dim: int, index: int) -> Node:
    return reshape_tensor(slice_tensor(x, dim, index, index + 1 or None), result.shape)


def lower_split(result: TensorType, x: Node, sizes: int | Sequence[int], dim: int = 0) -> list[Node]:
    bounds = range(0, x.shape[dim] + sizes, sizes) if isinstance(sizes, int) else accumulate(sizes, initial=0)
    return [slice_tensor(x, dim, start, stop) for start, stop in pairwise(bounds)]


def lower_concatenation(result: TensorType, parts: Sequence[Node], dim: int = 0) -> Node:
    return concatenate_tensors([cast_tensor(part, result.dtype) for part in parts], dim)


def lower_stack(result: TensorType, parts: Sequence[Node], dim: int = 0) -> Node:
    shape = replace_size(result.shape, dim % len(result.shape), 1)
    return lower_concatenation(result, [reshape_tensor(part, shape) for part in parts], dim)


def lower_padding(result: TensorType, x: Node, sizes: Sequence[int], mode: str = "constant", value: float = 0) -> Node:
    if mode != "constant" or len(sizes) != 2:
        raise NotImplementedError(f"padding must be constant and on the last axis, got {mode} with sizes {sizes}")
    before, after = (create_constant(np.full((*x.shape[:-1], size), value), x.dtype) for size in sizes)
    return concatenate_tensors([before, x, after], -1)


def lower_gather(operator: str, result: TensorType, x: Node, dim: int, indices: Node) -> Node:
    return create_node(operator, [x, indices], result.shape, axis=dim)


def lower_linear(result: TensorType, x: Node, weight: Node, bias: Node | None = None) -> Node:
    return apply_linear(x, weight.array.T, bias.array if bias else 0)


def lower_matrix_product(result: TensorType, x: Node, y: Node) -> Node:
    if y.is_constant and len(y.shape) == 2:
        return apply_linear(x, y.array)
    if prod(result.shape[:-2]) == 1 and min(len(x.shape), len(y.shape)) > 1:
        matrices = [reshape_tensor(operand, operand.shape[-2:]) for operand in (x, y)]
        return reshape_tensor(create_node("MatMul", matrices, result.shape[-2:]), result.shape)
    return create_node("MatMul", [x, y], result.shape)


def lower_convolution(
    result: TensorType,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
) -> Node:
    if x.operator == "Mul" and (affine := get_affine_coefficients(x, 1)):
        x, weight = x.inputs[0], create_constant(weight.array * affine[0], weight.dtype)
    inputs = [x, weight, *([bias] if bias else [])]
    return create_node("Conv", inputs, result.shape, strides=[*stride], pads=[*padding, *padding])


def lower_gru_cell(result: TensorType, x: Node, hidden_state: Node, *parameters: Node) -> Node:
    """torch orders the gates as reset, update and new. ONNX swaps the first two."""
    hidden_size = result.shape[1]
    order = np.arange(3 * hidden_size).reshape(3, -1)[[1, 0, 2]].ravel()
    input_weight, hidden_weight, *biases = (parameter.array[order] for parameter in parameters)
    weights = [create_constant(array[None]) for array in (input_weight, hidden_weight, np.concatenate(biases))]
    x, hidden_state = (reshape_tensor(tensor, (1, *tensor.shape)) for tensor in (x, hidden_state))
    inputs = [x, *weights, create_constant(np.ones(result.shape[0], np.int32)), hidden_state]
    cell = create_node("GRU", inputs, hidden_state.shape, hidden_size=hidden_size, linear_before_reset=1)
    return reshape_tensor(cell, result.shape)


def lower_layer_norm(
    result: TensorType, x: Node, shape: Sequence[int], weight: Node, bias: Node, epsilon: float = 1e-5, *_: Any
) -> Node:
    rows = reshape_tensor(x, (x.size // prod(shape), *shape))
    return reshape_tensor(
        create_node("LayerNormalization", [rows, weight, bias], rows.shape, axis=1, epsilon=epsilon), x.shape
    )


def lower_softmax(result: TensorType, x: Node, dim: int) -> Node:
    source, axis = find_source_axis(x, dim)
    return reshape_tensor(create_node("Softmax", [source], source.shape, axis=axis), x.shape)


def lower_attention(result: TensorType, query: Node, key: Node, value: Node, *, scale: float | None = None) -> Node:
    query = lower_elementwise("Mul", result, query, scale or query.shape[-1] ** -0.5)
    logits = create_node("MatMul", [query, lower_transpose(result, key, -1, -2)], (*query.shape[:-1], key.shape[-2]))
    return create_node("MatMul", [lower_softmax(result, logits, -1), value], result.shape)


def lower_skip_unless(
    result: TensorType, is_needed: Node, values: Sequence[Node], defaults: Sequence[Node]
) -> list[Node]:
    condition = strip_reshape(is_needed)
    if condition.size > 1:
        flags = reshape_tensor(cast_tensor(condition, np.float32), (condition.size,))
        condition = cast_tensor(reduce_tensor("ReduceMax", flags, 0), bool)
    branch = create_node("If", [condition, *values, *defaults], ())
    return [select_output(branch, index) for index in range(len(values))]


ELEMENTWISE_OPERATORS = {
    **{name.lower(): name for name in ("Abs", "Add", "Cos", "Div", "Exp", "Log", "Mul", "Neg", "Reciprocal")},
    **{name.lower(): name for name in ("Relu", "Sigmoid", "Sin", "Sqrt", "Sub", "Tanh")},
    **{"maximum": "Max", "minimum": "Min", "__and__": "And", "__or__": "Or", "bitwise_not": "Not", "round": "Round"},
    **{"mul_": "Mul", "relu_": "Relu"},
}
COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "amax": "ReduceMax", "amin": "ReduceMin"}
VIEWS = ("alias", "clone", "contiguous", "detach", "dropout", "flatten", "reshape", "squeeze", "unsqueeze", "view")

# By the name of the operator, without its overload. An in-place operator must not modify a view.
LOWERINGS: dict[str, Callable[..., Node | list[Node]]] = {
    **{name: partial(lower_elementwise, operator) for name, operator in ELEMENTWISE_OPERATORS.items()},
    **{name: partial(lower_comparison, operator) for name, operator in COMPARISONS.items()},
    **{name: partial(lower_reduction, operator) for name, operator in REDUCTIONS.items()},
    **dict.fromkeys(VIEWS, lambda result, x, *_, **__: reshape_tensor(x, result.shape)),
    **dict.fromkeys(("to", "type_as"), lambda result, x, *_, **__: cast_tensor(x, result.dtype)),
    **dict.fromkeys(("expand", "expand_as"), lambda result, x, *_: expand_tensor(x, result.shape)),
    **dict.fromkeys(("split", "split_with_sizes"), lower_split),
    "argmax": partial(lower_index_reduction, "ArgMax"),
    "argmin": partial(lower_index_reduction, "ArgMin"),
    "cat": lower_concatenation,
    "clamp": lower_clamp,
    "conv2d": lower_convolution,
    "gather": partial(lower_gather, "GatherElements"),
    "gelu": lower_gelu,
    "gru_cell": lower_gru_cell,
    "index_select": partial(lower_gather, "Gather"),
    "layer_norm": lower_layer_norm,
    "linalg_vector_norm": lower_norm,
    "linear": lower_linear,
    "matmul": lower_matrix_product,
    "ne": lambda result, x, y: apply_elementwise("Not", lower_comparison("Equal", result, x, y)),
    "pad": lower_padding,
    "permute": lambda result, x, axes: transpose_tensor(x, axes),
    "pixel_shuffle": lambda result, x, size: create_node("DepthToSpace", [x], result.shape, blocksize=size, mode="CRD"),
    "pow": lower_power,
    "rsub": lambda result, x, y: lower_elementwise("Sub", result, y, x),
    "scaled_dot_product_attention": lower_attention,
    "select": lower_select,
    "silu": lambda result, x: apply_elementwise("Mul", x, apply_elementwise("Sigmoid", x)),
    "skip_unless": lower_skip_unless,
    "slice": lower_slice,
    "softmax": lower_softmax,
    "square": lambda result, x: lower_power(result, x, 2),
    "stack": lower_stack,
    "transpose": lower_transpose,
    "unbind": lambda result, x, dim=0: [lower_select(result, x, dim, index) for index in range(x.shape[dim])],
    "where": lower_where,
}
