"""The named inputs and outputs of the methods of a `FilterStep`."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor, nn

from latentcbf.config import LookaheadConfig
from latentcbf.control.step import RESAMPLE_COUNT, FilterStep, StepOutput
from latentcbf.runtime.backend import Arrays, MethodName


class Signature(NamedTuple):
    """The inputs of a method at the start of an episode, in the order of its parameters, and its output names."""

    inputs: Arrays
    output_names: Sequence[str]


class MethodModule(nn.Module):
    """A module whose `forward` is a bound `method` of another module, with its results as a flat tuple."""

    def __init__(self, method: Any) -> None:
        super().__init__()
        self.owner, self.method_name = method.__self__, method.__name__

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = getattr(self.owner, self.method_name)(*inputs)
        return tuple(outputs) if isinstance(outputs, tuple) else (outputs,)


def create_signature(
    step: FilterStep, name: MethodName | Literal["forward"], batch_size: int, lookahead: LookaheadConfig | None = None
) -> Signature:
    """Return the signature of the method `name` of `step`, for `batch_size` robots. Chunks need `lookahead`."""
    spec, fault = step.spec, np.zeros(batch_size, np.int64)
    state = np.full((batch_size, step.layout.size), np.nan, np.float32)
    action = np.zeros((batch_size, spec.action_size), np.float32)
    if name == "predict":
        return Signature({"state": state, "action": action}, ["next_state"])
    settings = {key: value.cpu().numpy() for key, value in step.get_settings()._asdict().items()}
    if name == "decide":
        samples = np.full((batch_size, RESAMPLE_COUNT, spec.action_size), np.nan, np.float32)
        return Signature({"state": state, "action": action, "samples": samples, **settings}, StepOutput._fields)
    if name == "select_chunk":
        assert lookahead
        samples = np.zeros((lookahead.sample_count, lookahead.horizon, spec.action_size), np.float32)
        chunk_inputs: Arrays = {"samples": samples, "step_count": np.array([lookahead.horizon], np.int64)}
        return Signature({"state": state, **chunk_inputs, "threshold": settings["threshold"]}, ["chunk"])
    observations = {key: np.zeros((batch_size, *shape), spec.dtypes[key]) for key, shape in spec.shapes.items()}
    if name == "observe":
        inputs: Arrays = {"state": state, "fault": fault, "threshold": settings["threshold"], **observations}
        return Signature(inputs, ["next_state", "negative_log_likelihood"])
    inputs = {"state": state, "action": action, "fault": fault, **observations}
    return Signature(inputs, [*StepOutput._fields, "next_state"])
