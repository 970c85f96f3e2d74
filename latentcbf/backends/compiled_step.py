"""The back end for a filter checkpoint: ONNX Runtime on a CPU, and torch on a GPU."""

from collections.abc import Callable
from pathlib import Path
from typing import Self

import numpy as np
import torch

from latentcbf.backends.device_program import DeviceMethod, compile_for_device
from latentcbf.backends.graph_cache import write_graph
from latentcbf.backends.onnx_export import compute_method_key, load_method
from latentcbf.backends.signature import Signature, create_signature
from latentcbf.backends.step_methods import isolate_method
from latentcbf.backends.tiling import TiledMethod, compute_tile_size
from latentcbf.config import InputLimits, LookaheadConfig
from latentcbf.control.step import FilterStep
from latentcbf.monitors.camera import compute_mean_thumbnails
from latentcbf.runtime.backend import STEP_METHOD_NAMES, Arrays, CompiledMethod, MethodName
from latentcbf.runtime.onnx_session import OnnxSession

GPU_MIN_WORKLOAD = 5e6  # parameters × robots; below it, kernel launches take longer than the step does on one core
QUANTILE_SLACK = 3  # standard deviations


def select_device(step: FilterStep, batch_size: int) -> str:
    """Return "cuda" if a GPU is available and the workload exceeds `GPU_MIN_WORKLOAD`, and otherwise "cpu"."""
    decoder = step.safety_model.world_model.encoder.get_submodule("decoder")
    parameter_count = sum(p.numel() for p in step.parameters()) - sum(p.numel() for p in decoder.parameters())
    return "cuda" if parameter_count * batch_size > GPU_MIN_WORKLOAD and torch.cuda.is_available() else "cpu"


def estimate_input_limits(step: FilterStep) -> InputLimits | None:
    """Return wide limits for a filter of format 2 or 3, which stores only quantiles of its proprioception."""
    if step.thresholds.cameras is None:
        return None
    encoder = step.safety_model.world_model.encoder
    deviations = 1 / encoder.standardize_proprio(torch.ones(1, step.spec.proprio_size))[0, 1:].numpy()
    low, high = np.array(step.thresholds.cameras.proprio_range)[:, 1:] + [[-QUANTILE_SLACK], [QUANTILE_SLACK]]
    return InputLimits((low * deviations).tolist(), (high * deviations).tolist(), {}, {})


class CompiledStep:
    """Implements `latentcbf.runtime.backend.Backend` for `step`. A `device` of None calls `select_device`.

    `graph_directory` holds graphs that `save_graphs` wrote. Each is used only if its key matches.
    """

    def __init__(
        self,
        step: FilterStep,
        lookahead: LookaheadConfig,
        batch_size: int = 1,
        device: str | None = None,
        graph_directory: Path | None = None,
    ) -> None:
        self.step, self.spec, self.config, self.lookahead = step, step.spec, step.config, lookahead
        self.batch_size, self.requested_device, self.graph_directory = batch_size, device, graph_directory
        self.device = torch.device(device or select_device(step, batch_size))
        self.state_columns, self.persistent_columns = step.layout.columns, step.layout.persistent_columns
        self.input_limits = step.thresholds.inputs or estimate_input_limits(step)
        self.mean_thumbnails = compute_mean_thumbnails(step.safety_model.world_model.encoder)
        self.compiled_methods: dict[MethodName, CompiledMethod] = {}

    def create_default_inputs(self) -> Arrays:
        return create_signature(self.step, "decide", self.batch_size).inputs

    def compile_method(self, name: MethodName) -> CompiledMethod:
        if name not in self.compiled_methods:
            method, signature = self.prepare_method(name)
            compiled_method: CompiledMethod
            if self.device != torch.device("cpu"):
                function = compile_for_device(method, signature, self.device)
                compiled_method = DeviceMethod(function, [*signature.inputs], self.device)
            elif (tile_size := compute_tile_size(self.batch_size, self.spec)) < self.batch_size:
                tile_signature = create_signature(self.step, name, tile_size, self.lookahead)
                row_names = [key for key, x in signature.inputs.items() if x.shape != tile_signature.inputs[key].shape]
                session = load_method(method, tile_signature, self.graph_directory)
                compiled_method = TiledMethod(session, row_names, tile_size, self.batch_size)
            else:
                compiled_method = self.load_session(name)
            compiled_method(signature.inputs)  # the first call is slower than the others
            self.compiled_methods[name] = compiled_method
        return self.compiled_methods[name]

    def prepare_method(self, name: MethodName) -> tuple[Callable, Signature]:
        """Return the method `name` as a function of tensors, and its signature."""
        signature = create_signature(self.step, name, self.batch_size, self.lookahead)
        return isolate_method(self.step, name, self.lookahead), signature

    def load_session(self, name: MethodName) -> OnnxSession:
        """Return the method `name` in ONNX Runtime."""
        return load_method(*self.prepare_method(name), self.graph_directory)

    def save_graphs(self, directory: Path) -> None:
        """Write the graphs that every filter needs to `directory`."""
        for name in STEP_METHOD_NAMES:
            if key := compute_method_key(*self.prepare_method(name)):
                write_graph(directory, key, self.load_session(name).model)

    def resize_batch(self, batch_size: int) -> Self:
        if batch_size == self.batch_size:
            return self
        return type(self)(self.step, self.lookahead, batch_size, self.requested_device, self.graph_directory)
