"""Every architecture gives the same step in a graph as in eager torch."""

import numpy as np
import pytest
import torch

from latentcbf.backends.compiled_step import CompiledStep
from latentcbf.backends.signature import MethodModule
from latentcbf.config import FilterConfig, LookaheadConfig, Thresholds
from latentcbf.control.step import FilterStep
from latentcbf.models.critic import Critic, ValueNetwork
from latentcbf.models.margin import Margin
from latentcbf.models.safety_model import SafetyModel
from world_model.dynamics.config import DynamicsConfig
from world_model.encoder.dino import Dino
from world_model.encoder.model import EncoderConfig, ObservationEncoder
from world_model.model import WorldModel
from world_model.spec import RobotSpec

BOUNDS = [-1.0, 0.0, 0.2], [2.0, 1.0, 0.9]
SPECS = {
    "velocities": RobotSpec({"front": [28, 28]}, 2, *BOUNDS, [1]),
    "targets": RobotSpec({"front": [60, 90]}, 1, *BOUNDS, [], [0], [0.1], [[1.0, 0.0]], longest_side=40),
    "no_proprio": RobotSpec({"front": [9, 13], "depth": [20, 20]}, 0, *BOUNDS, [], one_channel_cameras=["depth"]),
}


@pytest.mark.parametrize(
    ("spec_name", "predictor", "has_backbone", "batch_size"),
    [("velocities", "transformer", True, 2), ("targets", "rssm", False, 1), ("no_proprio", "transformer", False, 1)],
)
def test_a_graph_matches_eager_torch(dino_directory, spec_name, predictor, has_backbone, batch_size):
    spec, backbone = SPECS[spec_name], Dino.from_pretrained(str(dino_directory), 2, 4) if has_backbone else None
    if backbone:
        backbone.components.normal_()
    encoder = ObservationEncoder(EncoderConfig(28, 4, 3, 4, 6, 5, 8), spec, backbone)
    model = WorldModel(DynamicsConfig(4, 8, 2, None, 0, predictor), encoder)
    critic = Critic(model.latent_size, 8, spec.action_size, action_input=has_backbone)
    safety_model = SafetyModel(model, Margin(model.feature_size, 8, 4), critic, ValueNetwork(model.latent_size, 8))
    step = FilterStep(safety_model.eval(), Thresholds(0.5, 0.05, hold_steps=2), FilterConfig("cbf", 0.5, 0.1))
    backend = CompiledStep(step, LookaheadConfig(2, 1, 3, 1, 1, 0), batch_size, "cpu")
    generator, state = np.random.default_rng(0), backend.create_default_inputs()["state"]
    for name in ["observe", "observe", "predict", "decide", *["select_chunk"] * (batch_size == 1)]:
        method, signature = backend.prepare_method(name)
        inputs = signature.inputs | {"state": state}
        for key in (key for key in inputs if key in (*spec.shapes, "action", "samples")):
            inputs[key] = generator.uniform(0, 255 if key in spec.cameras else 1, inputs[key].shape).astype(
                inputs[key].dtype
            )
        with torch.no_grad():
            expected = MethodModule(method)(*map(torch.from_numpy, inputs.values()))
        outputs = backend.compile_method(name)(inputs)
        for output, tensor in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(output, tensor.numpy(), rtol=1e-3, atol=1e-3, strict=True, err_msg=name)
        state = outputs[0] if name == "observe" else state
