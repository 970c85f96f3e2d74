"""The back end for a file that `latentcbf export` wrote."""

import json
from pathlib import Path
from typing import Any, Self

import numpy as np

from latentcbf.config import override_settings
from latentcbf.runtime.backend import Arrays, CompiledMethod, MethodName
from latentcbf.runtime.export_format import FORMAT, METADATA_KEY, RuntimeMetadata
from latentcbf.runtime.onnx_session import OnnxSession
from world_model.errors import ArtifactError, check_format, wrap_artifact_errors
from world_model.schema import deserialize_config, serialize_config

RUNTIME_SETTINGS = ("decay", "delay")  # the keys of `FilterConfig` that no graph depends on


class ExportedBackend:
    """Implements `latentcbf.runtime.backend.Backend` for one robot, with the graphs in the ONNX file at `path`.

    `risk` and `settings` are those of `RuntimeFilter.load_onnx`.
    """

    def __init__(self, path: Path, risk: float | None, settings: dict[str, Any]) -> None:
        if not path.is_file():
            raise ArtifactError(f"path must be an ONNX file that `latentcbf export` wrote, got {path}")
        with wrap_artifact_errors(path):
            metadata = read_metadata(path, content := path.read_bytes())
            self.sessions = {name: OnnxSession(graph.to_graph(content)) for name, graph in metadata.graphs.items()}
            self.mean_thumbnails = {camera: x.to_array() for camera, x in metadata.mean_thumbnails.items()}
            self.default_inputs = {name: x.to_array() for name, x in metadata.default_inputs.items()}
        self.spec, self.input_limits = metadata.spec, metadata.input_limits
        self.state_columns = {name: slice(*bounds) for name, bounds in metadata.state_columns.items()}
        self.persistent_columns = metadata.persistent_columns
        self.config, self.lookahead = override_settings(metadata.config, metadata.lookahead, settings)
        check_graph_settings(serialize_config(metadata.config), settings)
        if self.config.decay is None:
            raise ValueError("decay must be a number, got None")
        thresholds = metadata.thresholds if risk is None else metadata.thresholds.select_risk(risk)
        self.default_inputs["threshold"] = np.array(thresholds.value_threshold, np.float32)
        self.default_inputs["decay"] = np.array(self.config.decay, np.float32)

    def create_default_inputs(self) -> Arrays:
        return {name: array.copy() for name, array in self.default_inputs.items()}

    def compile_method(self, name: MethodName) -> CompiledMethod:
        return self.sessions[name]

    def resize_batch(self, batch_size: int) -> Self:
        if batch_size != 1:
            raise ValueError(f"an exported filter must run 1 robot, got {batch_size}: use SafetyFilter, or copy()")
        return self


def read_metadata(path: Path, content: bytes) -> RuntimeMetadata:
    """Return the runtime's entry in the metadata of the ONNX model `content`, which was read from `path`."""
    entries = OnnxSession(content, optimize=False).session.get_modelmeta().custom_metadata_map
    if METADATA_KEY not in entries:
        raise ArtifactError(
            f"{path} must be exported by latentcbf 0.4.0 or later, and has no {METADATA_KEY!r} metadata: "
            "run `latentcbf export` again"
        )
    entry = json.loads(entries[METADATA_KEY])
    check_format(path, entry["format"], FORMAT)
    return deserialize_config(RuntimeMetadata, entry)


def check_graph_settings(exported_settings: dict[str, Any], settings: dict[str, Any]) -> None:
    """Raise `ValueError` if one of `settings` requires other graphs than those for `exported_settings`."""
    for key, value in settings.items():
        exported_value = exported_settings[key]
        # The graphs include the drift monitor or not, and the runtime decides whether its state persists.
        is_runtime_setting = key in RUNTIME_SETTINGS or (key == "drift" and "none" not in (value, exported_value))
        if not is_runtime_setting and not np.array_equal(value, exported_value):
            raise ValueError(
                f"{key} must be the exported {exported_value!r}, got {value!r}: export again with filter.{key}="
            )
