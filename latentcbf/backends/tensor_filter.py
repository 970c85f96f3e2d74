"""The filter step on tensors, for a simulator or a policy that runs on a GPU."""

from collections.abc import Mapping

import torch
from torch import Tensor

from latentcbf.backends.device_program import compile_for_device
from latentcbf.backends.onnx_export import ExportedStep
from latentcbf.control.step import FilterStep, StepOutput


class TensorFilter:
    """The step of an exported ONNX file for `batch_size` robots, as a pure function of tensors on `device`.

    A call neither synchronises with the host nor copies between devices, so a CUDA graph can capture it.
    """

    def __init__(self, step: FilterStep, batch_size: int, device: str | torch.device) -> None:
        exported_step = ExportedStep(step)
        signature = exported_step.create_signature(batch_size)
        self.function = compile_for_device(exported_step.forward, signature, torch.device(device))
        self.examples = {name: torch.from_numpy(array).to(device) for name, array in signature.inputs.items()}

    def create_initial_state(self) -> Tensor:
        """Return the state (B, S) at the start of an episode, which is NaN."""
        return self.examples["state"].clone()

    def __call__(self, state: Tensor, observation: Mapping[str, Tensor], action: Tensor) -> tuple[StepOutput, Tensor]:
        """Filter `action` (B, A) after `observation`. Return the decisions and the next state.

        Raises:
            ValueError: An input is missing, or has another shape, dtype or device than the filter was compiled for.
        """
        inputs = {**observation, "state": state, "action": action, "fault": self.examples["fault"]}
        for name, example in self.examples.items():
            if (actual := _describe_type(inputs.get(name))) != (expected := _describe_type(example)):
                raise ValueError(f"{name} must be {expected}, got {actual}")
        *outputs, next_state = self.function(*(inputs[name] for name in self.examples))
        return StepOutput(*outputs), next_state


def _describe_type(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)} on {value.device}"
    return type(value).__name__
