"""The methods of a `FilterStep` that a back end compiles, each with only the attributes that it may read.

A graph's key covers those attributes. The others are removed, so they can change without a new trace.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from math import nan
from types import SimpleNamespace

from torch import Tensor, nn

from latentcbf.config import LookaheadConfig
from latentcbf.control.chunk_steering import select_chunk
from latentcbf.control.step import FilterStep
from latentcbf.runtime.backend import MethodName


class StepMethods(nn.Module):
    """The methods of `step`, as functions of positional tensors."""

    def __init__(self, step: FilterStep, lookahead: LookaheadConfig | None) -> None:
        super().__init__()
        self.step, self.lookahead = step, lookahead

    def observe(self, state: Tensor, fault: Tensor, threshold: Tensor, *observations: Tensor) -> tuple[Tensor, Tensor]:
        return self.step.observe(state, fault, *observations, threshold=threshold)

    def predict(self, state: Tensor, action: Tensor) -> Tensor:
        return self.step.predict(state, action)

    def decide(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.step.decide(*inputs)

    def select_chunk(self, *inputs: Tensor) -> Tensor:
        assert self.lookahead
        return select_chunk(self.step, self.lookahead, *inputs)


def isolate_method(step: FilterStep, name: MethodName, lookahead: LookaheadConfig) -> Callable:
    """Return the method `name` of a `StepMethods`, on a shallow copy of `step` that has no other attributes."""
    isolated_step, limits = copy(step), step.monitor_thresholds
    attributes = vars(isolated_step)
    attributes["monitor_thresholds"] = SimpleNamespace(drift=limits.drift, cameras=limits.cameras)
    if name in ("observe", "predict"):
        attributes.update(
            config=None, thresholds=None, uses_context=None, _buffers={}, _modules={"safety_model": step.safety_model}
        )
        attributes.update(weight_values=None, is_movable=None)
        attributes.pop("steering", None)
    else:  # the fields of `StepSettings` are inputs, and the runtime applies the delay and the persistence of drift
        attributes["config"] = replace(step.config, decay=None, delay=None, drift="episode")
        attributes["thresholds"] = replace(step.thresholds, value_threshold=nan, risk=nan, curve=())
    if name == "predict":
        attributes["monitor_thresholds"] = None
    if name == "select_chunk":
        attributes["config"] = None
    chunk_config = replace(lookahead, decay=nan) if name == "select_chunk" else None
    return getattr(StepMethods(isolated_step, chunk_config), name)
