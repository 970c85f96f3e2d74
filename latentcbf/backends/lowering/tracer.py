"""Trace a function through torch's dispatcher. An operation that depends on no input is folded into a constant.

In inference mode the dispatcher reports the same operators that `torch.export` records, in a twentieth of the time.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from latentcbf.backends.lowering.nodes import Node, create_constant
from latentcbf.backends.lowering.operators import LOWERINGS, TensorType

# Their results depend only on the type of their tensor argument.
CONSTRUCTORS = frozenset({"full_like", "new_full", "new_ones", "new_zeros", "ones_like", "zeros_like"})


class Tracer(TorchDispatchMode):
    """Executes each operation, and lowers it if an argument has a node."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes: dict[Tensor, Node] = {}  # a tensor is hashed by its identity

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch._dynamo, which takes longer than every trace together

    def get_node(self, value: Any) -> Any:
        """Return the node of a tensor, which is a constant unless it depends on an input. Other values are kept."""
        return self.nodes.get(value) or create_constant(value.numpy(force=True)) if isinstance(value, Tensor) else value

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.overloadpacket.__name__
        result = function(*args, **kwargs)
        leaves = (leaf for x in (*args, *kwargs.values()) for leaf in (x if isinstance(x, list | tuple) else [x]))
        if name in CONSTRUCTORS or not any(isinstance(x, Tensor) and x in self.nodes for x in leaves):
            return result
        if name not in LOWERINGS:
            raise NotImplementedError(f"an operator on a graph's inputs must be a key of LOWERINGS, got {function}")
        tensors = [result] if isinstance(result, Tensor) else result
        if any(tensor.numel() for tensor in tensors):
            result_type = TensorType(tuple(tensors[0].shape), tensors[0].numpy(force=True).dtype)
            nodes = LOWERINGS[name](result_type, *map_aggregate(args, self.get_node), **kwargs)
            pairs = zip(tensors, [nodes] if isinstance(nodes, Node) else nodes, strict=True)
            self.nodes.update({tensor: node for tensor, node in pairs if node.size and not node.is_constant})
        return result


def trace_function(
    function: Callable[..., Sequence[Tensor]], examples: Mapping[str, np.ndarray]
) -> tuple[list[Node], list[Node]]:
    """Return the input nodes and the output nodes of `function`, for positional arguments like `examples`.

    Raises:
        NotImplementedError: `function` branches on an input, or applies an operator that has no lowering.
    """
    tracer, inputs = Tracer(), [Node(name, "Input", array.shape, array.dtype) for name, array in examples.items()]
    with torch.inference_mode(), torch.device("cpu"):
        arguments = [torch.from_numpy(array.copy()) for array in examples.values()]
        tracer.nodes.update({tensor: node for tensor, node in zip(arguments, inputs, strict=True) if node.size})
        with tracer:
            outputs = function(*arguments)
        return inputs, [*map(tracer.get_node, outputs)]
