"""Write nodes as an ONNX model. Only the nodes that an output depends on are written."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from onnx import GraphProto, NodeProto, ValueInfoProto, helper, numpy_helper

from latentcbf.backends.lowering.nodes import Node, create_indices, select_output

OPSET_VERSION, IR_VERSION = 18, 8
MAX_LOCAL_CONSTANT_BYTES = 255  # a branch has its own copy of a smaller constant, which an "If" then need not pass


def serialize_model(inputs: Sequence[Node], outputs: Mapping[str, Node]) -> bytes:
    """Return the serialised model that computes the named `outputs` from `inputs`."""
    graph = GraphWriter("step", frozenset(inputs)).write_graph(outputs)
    graph.input.extend(_describe_tensor(x.name, x) for x in inputs)
    opsets = [helper.make_opsetid("", OPSET_VERSION)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION).SerializeToString()


class GraphWriter:
    """Writes the main graph, or a branch of the main graph `root`. The enclosing graphs compute `outer_nodes`."""

    def __init__(self, name: str, outer_nodes: frozenset[Node], root: "GraphWriter | None" = None) -> None:
        self.name, self.outer_nodes, self.root = name, outer_nodes, root or self
        self.constants: dict[str, Node] = {}

    def write_graph(self, outputs: Mapping[str, Node]) -> GraphProto:
        """Return the graph that computes the named `outputs`."""
        nodes, protos = _find_unconditional_nodes(outputs.values(), self.outer_nodes), []
        slice_groups = _group_slices(nodes)
        for node in nodes:
            if node.operator == "If":  # ONNX requires a definition to precede its use in a branch
                protos.append(self._write_if(node, self.outer_nodes | {x for x in nodes if x.depth < node.depth}))
            elif node.operator == "Slice":
                protos += [self._write_slices(slice_groups[node])] if node in slice_groups else []
            elif node.operator == "DotProduct":
                protos.append(self._write_node("Gemm", node.inputs, [node.name], {"transB": 1}))
            elif node.operator != "Output":
                output_names = ["", node.name] if node.operator == "GRU" else [node.name]
                protos.append(self._write_node(node.operator, node.inputs, output_names, node.attributes))
        protos += [self._write_node("Identity", [node], [key], {}) for key, node in outputs.items()]
        initializers = [numpy_helper.from_array(x.array, name) for name, x in self.constants.items()]
        return helper.make_graph(protos, self.name, [], [_describe_tensor(*x) for x in outputs.items()], initializers)

    def _write_node(self, operator: str, inputs: Sequence[Node], outputs: list[str], attributes: dict) -> NodeProto:
        input_names = [self._store_constant(x) if x.is_constant else x.name for x in inputs]
        return helper.make_node(operator, input_names, outputs, **attributes)

    def _store_constant(self, constant: Node) -> str:
        """Return the name under which this graph reads `constant`."""
        is_local = self is not self.root and constant.array.nbytes <= MAX_LOCAL_CONSTANT_BYTES
        name = f"{self.name}/{constant.name}" if is_local else constant.name
        (self if is_local else self.root).constants[name] = constant
        return name

    def _write_if(self, node: Node, outer_nodes: frozenset[Node]) -> NodeProto:
        condition, *results = node.inputs
        count, branches = len(results) // 2, {}
        for key, values in ("then_branch", results[:count]), ("else_branch", results[count:]):
            writer = GraphWriter(f"{node.name}/{key}", outer_nodes, self.root)
            branches[key] = writer.write_graph({f"{writer.name}/{index}": x for index, x in enumerate(values)})
        return self._write_node("If", [condition], [select_output(node, i).name for i in range(count)], branches)

    def _write_slices(self, slices: list[Node]) -> NodeProto:
        """Return one operation for disjoint `slices` of one axis of one tensor."""
        first = slices[0]
        source, axis, indices = first.inputs[0], first.attributes["axis"], first.attributes["indices"]
        if len(slices) == 1:
            arguments = [create_indices([x]) for x in (indices.start, indices.stop, axis, indices.step)]
            return self._write_node("Slice", [source, *arguments], [first.name], {})
        names = {x.attributes["indices"].start: x.name for x in slices}
        bounds = sorted({0, source.shape[axis], *names, *(x.attributes["indices"].stop for x in slices)})
        sizes = create_indices([stop - start for start, stop in pairwise(bounds)])
        output_names = [names.get(start, f"{first.name}/{start}") for start in bounds[:-1]]
        return self._write_node("Split", [source, sizes], output_names, {"axis": axis})


def _find_unconditional_nodes(outputs: Iterable[Node], outer_nodes: frozenset[Node]) -> list[Node]:
    """Return the nodes that `outputs` depend on whichever branch each "If" takes, in topological order."""
    nodes, pending = set(), [*outputs]
    while pending:
        if (node := pending.pop()) not in nodes and node not in outer_nodes and not node.is_constant:
            nodes.add(node)
            pending += node.inputs[:1] if node.operator == "If" else node.inputs
    return sorted(nodes, key=lambda node: (node.depth, node.name))


def _group_slices(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """Partition the slices among `nodes` into groups that one "Split" computes. A group's key is its first member."""
    groups: dict[tuple, list[list[Node]]] = defaultdict(list)
    for node in (node for node in nodes if node.operator == "Slice"):
        indices = node.attributes["indices"]
        candidates = groups[node.inputs[0], node.attributes["axis"], None if indices.step == 1 else node]
        group = next((x for x in candidates if all({*indices}.isdisjoint(y.attributes["indices"]) for y in x)), None)
        if group is None:
            candidates.append(group := [])
        group.append(node)
    return {group[0]: group for candidates in groups.values() for group in candidates}


def _describe_tensor(name: str, node: Node) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(node.dtype), node.shape)
