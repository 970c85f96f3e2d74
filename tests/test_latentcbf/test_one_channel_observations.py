"""Parsing of depth and thermal frames, in Python and in the exported graph."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from latentcbf.backends.onnx_export import ExportedStep, trace_method
from latentcbf.backends.signature import Signature
from latentcbf.decision import Cause
from latentcbf.observations import parse_observation
from latentcbf.runtime.onnx_session import OnnxSession
from world_model.spec import RobotSpec

FRAME_COUNT, SIZE = 6, (20, 24)
RGB = np.full((FRAME_COUNT, *SIZE, 3), 90, np.uint8)
SPEC = RobotSpec({"depth": [*SIZE]}, 0, [-1], [1], [], one_channel_cameras=["depth"])


def make_frames(dtype):
    """Return frames (T, H, W) that would change under rounding, clipping to 255 or float16."""
    values = np.random.default_rng(0).uniform(0.1, 1, (FRAME_COUNT, *SIZE))
    return ({"uint8": 255 * values, "uint16": 65535 * values}.get(dtype, 300 + values)).astype(dtype)


@pytest.mark.parametrize("shape", [SIZE, (*SIZE, 1)])
def test_a_frame_is_a_fault_only_if_no_pixel_is_finite(shape):
    frames = make_frames("float32")[:3]
    frames[1, 0, :3], frames[2] = [np.nan, np.inf, -np.inf], np.nan
    arrays, is_faulty = parse_observation({"depth": frames.reshape(3, *shape)}, SPEC, (3,))
    assert is_faulty.tolist() == [False, False, True] and np.isnan(frames[1, 0, 0])
    np.testing.assert_array_equal(arrays["depth"], np.nan_to_num(frames, posinf=0, neginf=0)[..., None], strict=True)
    with pytest.raises(ValueError, match=r"'depth'.*\(20, 24\) or \(20, 24, 1\), got uint8 of shape \(20, 24, 3\)"):
        parse_observation({"depth": RGB[0]}, SPEC)


def test_the_exported_graph_parses_frames_as_python_does():
    class IdentityStep(torch.nn.Module):
        spec, config = SPEC, SimpleNamespace(delay=None)

        def forward(self, state, action, fault, depth, proprio):
            return fault, depth

    frames = make_frames("float32")[:3, ..., None]
    inputs = {"state": np.zeros(3), "action": np.zeros(3), "fault": np.int64([0, Cause.STALE_FRAME, 0])}
    inputs |= {"depth": frames, "proprio": np.zeros((3, 0))}
    session = OnnxSession(trace_method(ExportedStep(IdentityStep()).forward, Signature(inputs, ["cause", "frames"])))
    frames[1, 0, :2, 0], frames[2] = [np.nan, np.inf], np.nan
    cause, parsed_frames = session(inputs)
    assert cause.tolist() == [Cause.NONE, Cause.STALE_FRAME, Cause.NONFINITE_OBSERVATION]
    np.testing.assert_array_equal(parsed_frames, parse_observation(inputs, SPEC, (3,))[0]["depth"])
