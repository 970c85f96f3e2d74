"""`RuntimeFilter.load_onnx` decides as `SafetyFilter` does, without torch."""

import json
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import onnx
import pytest

from latentcbf import FilteredPolicy, SafetyFilter
from latentcbf.backends.onnx_export import export_onnx
from latentcbf.backends.runtime_export import export_checkpoint
from latentcbf.config import OperatingPoint
from latentcbf.models.checkpoint import FilterCheckpoint
from latentcbf.runtime import RuntimeFilter

RUNTIME_ENVIRONMENT = Path(__file__).parents[3] / ".venv-runtime"  # `.ci/install runtime` creates it
CURVE = (OperatingPoint(0.05, 100, 0.1, 0.9, 0.2), OperatingPoint(0.45, 100, 0, 0.8, 0.03))
ROBOT_SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[2:]))
import numpy as np
from latentcbf import FilteredPolicy
from latentcbf.runtime import RuntimeFilter

class Policy:
    def plan(self, observation, n):
        return np.zeros((n, 16, 1))

safety_filter, observation = RuntimeFilter.load_onnx(sys.argv[1], log="log.jsonl"), dict(np.load("observation.npz"))
FilteredPolicy(Policy(), safety_filter).act(observation)
print(safety_filter.filter_chunk(observation, np.zeros((4, 1))).actions.tolist())
"""


class RandomPolicy:
    def __init__(self, scale=1):
        self.generator, self.scale = np.random.default_rng(0), scale

    def plan(self, observation, n):
        return self.scale * self.generator.uniform(-0.3, 0.3, (n, 16, 1))

    def act(self, observation):
        return self.plan(observation, 1)[0, 0]


@pytest.fixture(scope="module")
def checkpoint():
    pretrained = FilterCheckpoint.load("pretrained:dubins")
    return replace(pretrained, thresholds=replace(pretrained.thresholds, curve=CURVE))


@pytest.fixture(scope="module")
def onnx_path(checkpoint, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "filter.onnx"
    path.write_bytes(export_checkpoint(checkpoint))
    return path


def record_decisions(safety_filter, env):
    """Return the decisions of an episode for each interface, and of one with a wiring error."""
    policy, decisions = FilteredPolicy(RandomPolicy(), safety_filter), []
    for interface in ("step", "chunk", "lookahead", "miswired"):
        observation, _ = env.reset(seed=0, options={"state": [-1.2, 0.55, 0]})
        safety_filter.reset()
        for t in range(14):
            if interface == "lookahead":
                policy.act(observation)
                decisions.append(policy.decision)
            elif interface == "chunk":
                executed = [decisions[-1].action] if t else None
                decisions += safety_filter.filter_chunk(observation, np.zeros((3, 1)), executed).decisions[::-1]
            else:
                image = observation["image"][..., :: -1 if interface == "miswired" else 1]
                decisions.append(safety_filter(observation | {"image": image}, [np.nan if t == 3 else 0.01 * t]))
            observation, *_ = env.step(np.nan_to_num(decisions[-1].action))
    return [asdict(decision) for decision in decisions]


@pytest.mark.parametrize(
    ("risk", "settings", "options"),
    [(None, {}, {}), (0.05, {"decay": 0.4, "delay": 2, "drift": "episode"}, {}), (None, {}, {"shadow": True})],
)
def test_the_decisions_equal_those_of_safety_filter(checkpoint, onnx_path, dubins_env, risk, settings, options):
    safety_filter = SafetyFilter(checkpoint.select_risk(risk).override_keys(settings), **options)
    expected = record_decisions(safety_filter, dubins_env)
    runtime_filter = RuntimeFilter.load_onnx(onnx_path, risk=risk, **settings, **options)
    np.testing.assert_equal(record_decisions(runtime_filter, dubins_env), expected)
    assert {decision["status"] for decision in expected} >= {"nominal", "corrected", "fault"}
    assert "BGR" in expected[-1]["cause"]


@pytest.mark.parametrize("is_installed", [False, True])
def test_the_runtime_needs_no_other_dependency(onnx_path, dubins_env, dubins_filter, tmp_path, is_installed):
    command = [sys.executable, "-c", ROBOT_SCRIPT, onnx_path, "torch", "onnx", "gymnasium", "safetensors", "PIL"]
    if is_installed:
        if not RUNTIME_ENVIRONMENT.exists():
            pytest.skip("run `.ci/install runtime`")
        assert sum(path.lstat().st_size for path in RUNTIME_ENVIRONMENT.rglob("*")) < 200e6
        assert not [*RUNTIME_ENVIRONMENT.glob("lib/*/site-packages/torch")]
        command = [RUNTIME_ENVIRONMENT / "bin/python", "-I", "-c", ROBOT_SCRIPT, onnx_path]
    observation, _ = dubins_env.reset(seed=0, options={"state": [-0.8, 0.6, 0]})
    np.savez(tmp_path / "observation.npz", **observation)
    actions = json.loads(subprocess.check_output(command, cwd=tmp_path))
    FilteredPolicy(RandomPolicy(scale=0), dubins_filter).act(observation)
    assert np.any(actions) and np.allclose(actions, dubins_filter.filter_chunk(observation, np.zeros((4, 1))).actions)
    assert len((tmp_path / "log.jsonl").read_text().splitlines()) == 5


def test_the_file_is_a_valid_model_that_stores_its_weights_once(onnx_path):
    onnx.checker.check_model(model := onnx.load(onnx_path))
    largest_weight = max((tensor.raw_data for tensor in model.graph.initializer), key=len)
    entry = next(entry.value for entry in model.metadata_props if entry.key == "runtime")
    assert onnx_path.read_bytes().count(largest_weight) == 1 and len(entry) < model.graph.ByteSize()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "qp"}, "mode must be the exported '.*', got 'qp': export again with filter.mode="),
        ({"drift": "none"}, "drift must be the exported 'lasting', got 'none'"),
        ({"decay": 1.5}, r"decay must be in \[0, 1\), got 1.5"),
        ({"risk": 0.001}, "risk must be at least 0.03"),
    ],
)
def test_a_setting_that_the_file_cannot_provide_is_rejected(onnx_path, settings, message):
    with pytest.raises(ValueError, match=message):
        RuntimeFilter.load_onnx(onnx_path, **settings)


def test_an_unusable_file_is_named_with_its_defect(onnx_path, dubins_filter, tmp_path):
    path, content, model = tmp_path / "other.onnx", onnx_path.read_bytes(), onnx.load(onnx_path)
    with pytest.raises(ValueError, match="path must be an ONNX file"):
        RuntimeFilter.load_onnx(path)
    onnx.save(model, tmp_path / "external.onnx", save_as_external_data=True)
    for defective_content, message in [
        (export_onnx(dubins_filter.step), "run `latentcbf export` again"),  # as in 0.3.0
        (content[:1000], "is damaged"),
        (content.replace(b'"format": 1}', b'"format": 2}'), "upgrade latentcbf"),
        (onnx.ModelProto(domain="edited").SerializeToString() + content, "modified after the export"),
        ((tmp_path / "external.onnx").read_bytes(), "external data"),
    ]:
        path.write_bytes(defective_content)
        with pytest.raises(ValueError, match=f"other.onnx.*{message}"):
            RuntimeFilter.load_onnx(path)
