"""The entry that `latentcbf export` adds to an ONNX file's metadata, from which the runtime builds its back end.

The file's main graph is the whole step, which ONNX Runtime runs alone. The entry holds a graph for each method of a
back end. Their weights are references to byte ranges of the file, so each weight is stored once.
"""

import hashlib
from base64 import b64decode, b64encode
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from latentcbf.config import FilterConfig, InputLimits, LookaheadConfig, Thresholds
from latentcbf.runtime.backend import MethodName
from world_model.spec import RobotSpec

METADATA_KEY = "runtime"
FORMAT = 1


@dataclass(frozen=True)
class StoredArray:
    """A NumPy array as JSON values."""

    dtype: str
    values: Any  # nested lists, or a scalar

    @classmethod
    def from_array(cls, array: np.ndarray) -> Self:
        return cls(array.dtype.name, array.tolist())

    def to_array(self) -> np.ndarray:
        return np.array(self.values, self.dtype)


@dataclass(frozen=True)
class StoredGraph:
    """A serialised ONNX model, as a sequence of base64 literals and of (start, stop) byte ranges of the file."""

    segments: list[str | tuple[int, int]]
    checksum: str  # SHA-256

    @classmethod
    def from_graph(cls, graph: bytes, weights: Iterable[bytes], file_content: bytes) -> Self:
        """Store `graph`, with a reference for each of its `weights` that `file_content` holds. They are in order."""
        segments: list[str | tuple[int, int]] = []
        position = 0
        for weight in weights:
            if (start := file_content.find(weight)) >= 0 and (index := graph.find(weight, position)) >= 0:
                segments += [b64encode(graph[position:index]).decode(), (start, start + len(weight))]
                position = index + len(weight)
        return cls([*segments, b64encode(graph[position:]).decode()], hashlib.sha256(graph).hexdigest())

    def to_graph(self, file_content: bytes) -> bytes:
        """Return the serialised model. Raises `ValueError` if `file_content` is not what the export wrote."""
        graph = b"".join(b64decode(x) if isinstance(x, str) else file_content[slice(*x)] for x in self.segments)
        if hashlib.sha256(graph).hexdigest() != self.checksum:
            raise ValueError("a graph does not match its checksum, so the file was modified after the export")
        return graph


@dataclass(frozen=True)
class RuntimeMetadata:
    """The attributes of a `Backend` for one robot, its calibration and its graphs."""

    spec: RobotSpec
    config: FilterConfig
    lookahead: LookaheadConfig
    thresholds: Thresholds
    input_limits: InputLimits | None
    mean_thumbnails: dict[str, StoredArray]
    default_inputs: dict[str, StoredArray]
    state_columns: dict[str, tuple[int, int]]
    persistent_columns: list[int]
    graphs: dict[MethodName, StoredGraph]
    format: int = FORMAT
