"""Export a filter as one ONNX file, for ONNX Runtime alone and for `RuntimeFilter.load_onnx`."""

import json
from typing import get_args

import onnx

from latentcbf.backends.compiled_step import CompiledStep
from latentcbf.backends.onnx_export import export_onnx
from latentcbf.control.step import FilterStep
from latentcbf.models.checkpoint import FilterCheckpoint
from latentcbf.runtime.backend import MethodName
from latentcbf.runtime.export_format import METADATA_KEY, RuntimeMetadata, StoredArray, StoredGraph
from world_model.schema import serialize_config

MIN_SHARED_BYTES = 256  # of a tensor that is stored as a reference


def export_checkpoint(checkpoint: FilterCheckpoint, batch_size: int = 1) -> bytes:
    """Return the whole step for `batch_size` robots as an ONNX model, with the back end for one in its metadata."""
    step = FilterStep.from_checkpoint(checkpoint)
    backend, content = CompiledStep(step, checkpoint.lookahead, device="cpu"), export_onnx(step, batch_size)
    metadata = RuntimeMetadata(
        backend.spec,
        backend.config,
        backend.lookahead,
        checkpoint.thresholds,
        backend.input_limits,
        {camera: StoredArray.from_array(x) for camera, x in backend.mean_thumbnails.items()},
        {name: StoredArray.from_array(x) for name, x in backend.create_default_inputs().items()},
        {name: (columns.start, columns.stop) for name, columns in backend.state_columns.items()},
        backend.persistent_columns,
        {name: store_graph(backend.load_session(name).model, content) for name in get_args(MethodName)},
    )
    entry = onnx.StringStringEntryProto(key=METADATA_KEY, value=json.dumps(serialize_config(metadata)))
    # Concatenated protobuf messages are merged, so the entry is appended and the byte ranges of `content` stay valid.
    return content + onnx.ModelProto(metadata_props=[entry]).SerializeToString()


def store_graph(graph: bytes, file_content: bytes) -> StoredGraph:
    """Store the serialised model `graph`, with references to the tensors that `file_content` also holds."""
    tensors = onnx.load_from_string(graph).graph.initializer
    weights = (tensor.raw_data for tensor in tensors if len(tensor.raw_data) >= MIN_SHARED_BYTES)
    return StoredGraph.from_graph(graph, weights, file_content)
