"""Compile a method for a torch device, so that a CUDA graph can capture it.

`torch.export` rejects a dynamic shape and a read of a tensor on the host. Every constant is then computed once and
stored on the device, so a call copies nothing from the host and does not depend on torch's default device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from latentcbf.backends.signature import MethodModule, Signature
from latentcbf.runtime.backend import Arrays


def compile_for_device(method: Callable, signature: Signature, device: torch.device) -> fx.GraphModule:
    """Return a module's `method` as a function of tensors on `device`, which have the types in `signature`."""
    with torch.no_grad(), torch.device("cpu"):
        examples = tuple(map(torch.from_numpy, signature.inputs.values()))
        program = torch.export.export(MethodModule(method).eval(), examples, strict=False)
    stored_tensors, graph, root = {**program.state_dict, **program.constants}, fx.Graph(), nn.Module()
    input_specs, values, buffers = iter(program.graph_signature.input_specs), dict[fx.Node, Any](), dict[Tensor, str]()

    def move_argument(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return device if isinstance(value, torch.device) else value
        if value not in buffers:
            buffers[value] = f"constant_{len(buffers)}"
            root.register_buffer(buffers[value], value.detach().to(device, copy=True))
        return graph.get_attr(buffers[value])

    for node in program.graph.nodes:
        arguments, keywords = fx.map_arg(node.args, values.__getitem__), fx.map_arg(node.kwargs, values.__getitem__)
        if node.op == "placeholder":
            target = next(input_specs).target
            values[node] = stored_tensors[target].detach() if target else graph.placeholder(node.name)
        elif node.op == "output":
            graph.output(fx.node.map_aggregate(arguments[0], move_argument))
        elif node.meta.get("val") is None:  # an assertion about the examples, such as their device
            continue
        elif any(isinstance(values[x], fx.Node) for x in node.all_input_nodes):
            values[node] = graph.call_function(
                node.target, *fx.node.map_aggregate((arguments, keywords), move_argument)
            )
        else:
            values[node] = node.target(*arguments, **keywords)
    graph.eliminate_dead_code()
    return fx.GraphModule(root, graph)


@dataclass(frozen=True)
class DeviceMethod:
    """A `function` of tensors on `device`, as a function of the NumPy arrays at `input_names`."""

    function: Callable[..., Sequence[Tensor]]
    input_names: Sequence[str]
    device: torch.device

    def __call__(self, inputs: Arrays) -> list[np.ndarray]:
        with torch.no_grad():
            outputs = self.function(*(torch.from_numpy(inputs[key].copy()).to(self.device) for key in self.input_names))
        return [output.cpu().numpy() for output in outputs]
