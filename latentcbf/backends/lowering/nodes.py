"""The nodes of an ONNX graph with static shapes."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

Shape = tuple[int, ...]
NAME_BYTES = 8


@dataclass(frozen=True)
class Node:
    """A tensor and the operation that computes it. `name` is a hash of both, so equal subexpressions are equal nodes.

    `operator` is an ONNX operator, "Input", "DotProduct" for A Bᵀ, or "Output" for one result of an "If".
    """

    name: str
    operator: str = field(compare=False)
    shape: Shape = field(compare=False)
    dtype: np.dtype = field(compare=False)
    inputs: tuple["Node", ...] = field(default=(), compare=False, repr=False)
    attributes: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    depth: int = field(default=0, compare=False)  # the length of the longest path from an input or a constant

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.operator == "Constant"

    @property
    def array(self) -> np.ndarray:
        """The value of a constant."""
        return self.attributes["value"]


def create_node(
    operator: str, inputs: Sequence[Node], shape: Sequence[int], dtype: DTypeLike | None = None, **attributes: Any
) -> Node:
    """Return the result of `operator`. The default `dtype` is that of the first of `inputs`."""
    name = _compute_name(repr((operator, [x.name for x in inputs], tuple(shape), attributes)).encode())
    dtype, depth = np.dtype(inputs[0].dtype if dtype is None else dtype), 1 + max(x.depth for x in inputs)
    return Node(name, operator, tuple(shape), dtype, tuple(inputs), attributes, depth)


def create_constant(value: ArrayLike, dtype: DTypeLike | None = None) -> Node:
    """Return a constant with `value`."""
    array = np.asarray(value, dtype, order="C")
    name = _compute_name(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return Node(name, "Constant", array.shape, array.dtype, attributes={"value": array})


def create_indices(values: Sequence[int]) -> Node:
    """Return `values` as the int64 vector that operators take for a shape or for axes."""
    return create_constant(values, np.int64)


def select_output(node: Node, index: int) -> Node:
    """Return the result at `index` of the "If" `node`, whose inputs are a condition, values and as many defaults."""
    value = node.inputs[1 + index]
    return create_node("Output", [node], value.shape, value.dtype, index=index)


def _compute_name(content: bytes) -> str:
    return hashlib.sha256(content).digest()[:NAME_BYTES].hex()
