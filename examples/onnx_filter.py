"""Run an exported filter with onnxruntime and NumPy alone.

latentcbf export task=dubins
python examples/onnx_filter.py runs/dubins/filter.onnx
"""

import json
import os
import sys

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime


class OnnxFilter:
    """Runs the model at `path`, exported with `export.robots=1`, and holds its recurrent state."""

    def __init__(self, path: str) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # the operations are too small to gain from more threads
        self.session = onnxruntime.InferenceSession(path, options)
        self.shapes = {argument.name: argument.shape for argument in self.session.get_inputs()}
        self.dtypes = {x.name: np.uint8 if "uint8" in x.type else np.float32 for x in self.session.get_inputs()}
        metadata = self.session.get_modelmeta().custom_metadata_map
        self.statuses = json.loads(metadata["statuses"])
        self.persistent_columns = json.loads(metadata["persistent_columns"])
        self.state = np.full(self.shapes["state"], np.nan, np.float32)

    def reset(self) -> None:
        """Start an episode. With drift="lasting", the evidence of a distribution shift persists."""
        persistent_state = self.state[:, self.persistent_columns]
        self.state[:] = np.nan
        self.state[:, self.persistent_columns] = persistent_state

    def __call__(self, observation: dict, action: np.ndarray, stale: bool = False) -> tuple[np.ndarray, str]:
        """Return the safe action (A,) and the status. `stale` marks an observation that must not be used."""
        inputs = {key: observation[key][None] for key in observation.keys() & self.shapes.keys()}
        for key, frames in inputs.items():
            if self.shapes[key][3:] == [1]:  # a one-channel camera is float32 (1, H, W, 1)
                inputs[key] = frames.astype(np.float32).reshape(*frames.shape[:3], 1)
        inputs |= {"state": self.state, "action": np.float32([action]), "fault": np.int64([stale])}
        action, status, self.state = self.session.run(["safe_action", "status", "next_state"], inputs)
        return action[0], self.statuses[status[0]]


if __name__ == "__main__":
    safety_filter = OnnxFilter(sys.argv[1])
    # Replace the zeros with the robot's observation: uint8 RGB frames, and float32 for every other input.
    observation_shapes = {
        key: shape[1:] for key, shape in safety_filter.shapes.items() if key not in ("state", "action", "fault")
    }
    observation = {key: np.zeros(shape, safety_filter.dtypes[key]) for key, shape in observation_shapes.items()}
    print(*safety_filter(observation, np.zeros(safety_filter.shapes["action"][1])))
