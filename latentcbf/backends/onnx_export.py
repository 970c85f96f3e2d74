"""Trace a `FilterStep` to ONNX."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from latentcbf.backends.graph_cache import load_session
from latentcbf.backends.graph_key import compute_graph_key
from latentcbf.backends.lowering.serialization import serialize_model
from latentcbf.backends.lowering.tracer import trace_function
from latentcbf.backends.signature import MethodModule, Signature, create_signature
from latentcbf.control.step import RESAMPLE_COUNT, FilterStep
from latentcbf.decision import CAUSE_NAMES, CONSTRAINT_NAMES, STATUS_NAMES, Cause
from latentcbf.runtime.onnx_session import OnnxSession
from world_model.schema import serialize_config

NEXT_STATE_INDEX = 6  # among the outputs. Programs may read those by position, so new ones follow it


def trace_method(method: Callable, signature: Signature) -> bytes:
    """Return a module's `method` as a serialised ONNX model, for inputs of the shapes in `signature`."""
    inputs, outputs = trace_function(MethodModule(method).eval(), signature.inputs)
    return serialize_model(inputs, dict(zip(signature.output_names, outputs, strict=True)))


def compute_method_key(method: Any, signature: Signature) -> str | None:
    """Return the key of the graph that `trace_method` returns for these arguments."""
    input_types = {name: (str(array.dtype), array.shape) for name, array in signature.inputs.items()}
    return compute_graph_key(method.__self__, method.__name__, input_types, signature.output_names)


def load_method(method: Callable, signature: Signature, stored_directory: Path | None = None) -> OnnxSession:
    """Return a session for `method`, which is traced only if neither `stored_directory` nor a cache has its graph."""
    key = compute_method_key(method, signature)
    return load_session(key, partial(trace_method, method, signature), stored_directory)


class ExportedStep(nn.Module):
    """`step`, preceded by the handling of non-finite one-channel pixels that `parse_observation` does in Python.

    With a delay of d steps, the state has d A more columns after the first A: the pending commands, oldest first.
    """

    def __init__(self, step: FilterStep) -> None:
        super().__init__()
        self.step = step

    def create_signature(self, batch_size: int) -> Signature:
        """Return the signature of `forward` for `batch_size` robots."""
        signature = create_signature(self.step, "forward", batch_size)
        pending_size = (self.step.config.delay or 0) * self.step.spec.action_size
        signature.inputs["state"] = np.full((batch_size, self.step.layout.size + pending_size), np.nan, np.float32)
        return signature

    def forward(self, state: Tensor, action: Tensor, fault: Tensor, *observations: Tensor) -> tuple[Tensor, ...]:
        observation = dict(zip(self.step.spec.shapes, observations, strict=True))
        for name in self.step.spec.one_channel_cameras:
            is_finite = observation[name].abs() < torch.inf
            observation[name] = torch.where(is_finite, observation[name], 0)
            fault = torch.where(is_finite.flatten(1).float().sum(dim=1) > 0, fault, Cause.NONFINITE_OBSERVATION)
        if not (delay := self.step.config.delay):
            return self.step.forward(state, action, fault, *observation.values())
        action_size = self.step.spec.action_size
        pending, first_column = state[:, action_size : (delay + 1) * action_size], (delay + 1) * action_size
        state = torch.cat([state[:, :action_size], state[:, first_column:]], dim=1)
        predicted = state = self.step.observe(state, fault, *observation.values())[0]
        for command in pending.split(action_size, dim=1):
            predicted = self.step.predict(predicted, command)
        samples = action.new_full((len(action), RESAMPLE_COUNT, action_size), torch.nan)
        output = self.step.decide(predicted, action, samples, *self.step.get_settings())
        return *output, torch.cat([pending, output.safe_action, state[:, action_size:]], dim=1)


def export_onnx(step: FilterStep, batch_size: int = 1) -> bytes:
    """Return the whole `step` for `batch_size` robots as a serialised ONNX model, with its settings as metadata."""
    exported_step = ExportedStep(step)
    model = onnx.load_from_string(load_method(exported_step.forward, exported_step.create_signature(batch_size)).model)
    model.graph.output.insert(NEXT_STATE_INDEX, model.graph.output.pop())
    metadata = {
        "statuses": STATUS_NAMES,
        "causes": CAUSE_NAMES,
        "constraints": CONSTRAINT_NAMES,
        "persistent_columns": step.layout.persistent_columns if step.config.drift == "lasting" else [],
        "filter": serialize_config(step.config),
        "spaces": serialize_config(step.spec),
    }
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    return model.SerializeToString()
