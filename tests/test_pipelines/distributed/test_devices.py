"""The GPU path. Without a GPU, a fake device computes on the CPU, and rejects operations that mix devices."""

from itertools import islice

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from latentcbf import SafetyFilter
from latentcbf.training import loop
from pipelines.config.loader import compose_config
from pipelines.config.schema import validate_config
from pipelines.engine.runner import run_stage_if_stale
from pipelines.stages.registry import create_run
from policies import DiffusionPolicy
from world_model.model import WorldModel

TINY = ["task=dubins", "size=tiny"]
FAKE_DEVICE = torch.device("cpu", 1)
DATA_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
SAMPLED_BATCH_COUNT = 20  # more than a sampler yields from one set of rollouts


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __deepcopy__(self, memo):
        return torch.nn.Parameter(self.clone()) if isinstance(self, torch.nn.Parameter) else self.clone()


class FakeDeviceMode(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name, leaves = function.__name__, tree_leaves([arguments, keywords])
        has_device_input = any(isinstance(leaf, DeviceTensor) for leaf in leaves)
        has_cpu_input = any(isinstance(x, torch.Tensor) and not isinstance(x, DeviceTensor) and x.ndim for x in leaves)
        is_transfer = name in ("to", "copy_", "_has_compatible_shallow_copy_type")
        assert not has_device_input or (name not in ("numpy", "__array__") and (is_transfer or not has_cpu_input)), (
            f"{name} mixes devices"
        )
        result = function(*arguments, **keywords or {})
        if isinstance(result, torch.device) and has_device_input:
            return FAKE_DEVICE
        target = next((x for x in leaves if isinstance(x, torch.device | str) and str(x).startswith("cpu")), None)
        if target is None and function in _device._device_constructors():
            target = _device.CURRENT_DEVICE
        is_on_device = name != "cpu" and has_device_input if target is None else torch.device(target) == FAKE_DEVICE
        if name == "__get__" or (name.endswith("_") and not name.endswith("__")):
            is_on_device = isinstance(arguments[0] if arguments else keywords["tensor"], DeviceTensor)
        return tree_map_only(
            torch.Tensor,
            lambda x: x if isinstance(x, DeviceTensor) == is_on_device else move_tensor(x, is_on_device),
            result,
        )


def move_tensor(tensor, is_on_device):
    return tensor.as_subclass(DeviceTensor if is_on_device else torch.Tensor)


class OperatorTrace(TorchDispatchMode):
    """Records each operator with the shapes of its inputs, and rejects those that a CUDA graph cannot capture."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        tensors = [x for x in tree_leaves([arguments, keywords]) if isinstance(x, torch.Tensor)]
        if operator.name().startswith(("aten::index.", "aten::index_put")):
            assert all(x is None or x.dtype != torch.bool for x in arguments[1]), f"{operator} has a dynamic shape"
        else:
            assert not DATA_DEPENDENT_TAGS & set(operator.tags), f"{operator} synchronises with the host"
        assert operator is not torch.ops.aten.lift_fresh.default, "a constant is copied from the host"
        self.calls.append((operator, [x.shape for x in tensors]))
        return operator(*arguments, **keywords or {})


def trace_updates(trainer, network, compute_losses, batches, *_, **__):
    """Replaces `Trainer.train_network`, because Fabric does not support the fake device."""
    network.to(trainer.device)
    traces, batch_shapes = [], []
    for batch in islice(batches, SAMPLED_BATCH_COUNT):
        batch_shapes.append([x.shape for x in tree_leaves(batch)])
        if len(traces) < 2:
            network.zero_grad()
            with OperatorTrace() as trace:
                loss = compute_losses(batch)["loss"]
                loss.backward()
            assert isinstance(loss, DeviceTensor)
            traces.append(trace.calls)
    assert traces[0] == traces[1]
    assert batch_shapes == batch_shapes[:1] * SAMPLED_BATCH_COUNT
    network.eval().requires_grad_(False)


@pytest.fixture
def device(monkeypatch):
    if torch.cuda.is_available():
        yield torch.device("cuda", 0)
        return
    monkeypatch.setattr("pipelines.engine.context.select_training_device", lambda *_: FAKE_DEVICE)
    monkeypatch.setattr(loop.Trainer, "train_network", trace_updates)
    monkeypatch.setattr(torch.__future__, "_overwrite_module_params_on_conversion", True)
    _device._device_constructors.cache_clear()  # transformers fills it while it has replaced torch.linspace
    with FakeDeviceMode():
        yield FAKE_DEVICE


def test_every_network_trains_on_the_device_with_a_static_graph_and_loads_on_the_cpu(run_cli, run_directory, device):
    settings = (
        "familiarity.enabled=true",
        "evaluate.filters=[none,clf_cbf]",
        "critic.reachability.horizon=2",
        f"run_dir={run_directory}",
    )
    for command in ("train-world-model", "train-margin", "train-critic", "calibrate", "train-policy"):
        assert "up to date" not in run_cli(command, *TINY, "seed=1", *settings)
    assert "critic: done" in run_cli("train-critic", *TINY, "seed=1", *settings, "critic.action_input=true")
    run = create_run(validate_config(compose_config([*TINY, "seed=1"])), run_directory)
    run_stage_if_stale(run, run.all_stages["evaluation_model"])  # only a run from logs enables it
    safety_filter = SafetyFilter.load(run_directory / "filter", device="cpu")
    policy = DiffusionPolicy.load(run_directory / "policy")
    observation, _ = gym.make("latentcbf/Dubins-v0", image_size=32).reset(seed=0)
    assert safety_filter(observation, policy.act(observation)).status != "fault"


def test_the_backbone_and_the_transformer_train_on_the_device(run_cli, dino_directory, run_directory, device):
    run_cli(
        "train-world-model", *TINY, "world_model=dino", f"backbone.name={dino_directory}", f"run_dir={run_directory}"
    )
    assert WorldModel.load(run_directory / "world_model").encoder.backbone.components.abs().sum() > 0


def test_the_filter_decides_on_the_device_as_on_the_cpu(device, bag_env, bag_filter):
    safety_filter, (observation, _) = SafetyFilter.load("pretrained:bag", device=str(device)), bag_env.reset(seed=0)
    for action in ([0, 0, -1, 0, 0, 0, -1], [np.nan] * 7, [2, 0, 1, 1, 0, 0, 1]):
        actual, expected = safety_filter(observation, action), bag_filter(observation, action)
        assert actual.status == expected.status and actual.value == pytest.approx(expected.value, abs=5e-3)
        assert np.allclose(actual.action, expected.action, atol=0.02)
        observation, *_ = bag_env.step(expected.action)


def test_mixed_precision_keeps_float32_weights(run_cli, run_directory):
    run_cli("train-world-model", *TINY, "trainer.precision=mixed", "vision.fit.steps=3", f"run_dir={run_directory}")
    run_cli("train-policy", *TINY, "trainer.precision=mixed", "policy.fit.steps=3", f"run_dir={run_directory}")
    for network in WorldModel.load(run_directory / "world_model"), DiffusionPolicy.load(run_directory / "policy"):
        assert all(p.dtype == torch.float32 and p.isfinite().all() for p in network.parameters())


def test_too_few_gpus_are_named(run_cli, run_directory, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    arguments = "train-margin", *TINY, "trainer.accelerator=cuda", "margin.fit.steps=2", f"run_dir={run_directory}"
    assert "trainer.accelerator=cpu" in run_cli(*arguments, fails=True)
