"""A run on a simulator with a depth camera, from collection to export."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

from latentcbf import SafetyFilter, VectorSafetyWrapper
from latentcbf.data.store import EpisodeStore
from pipelines.cli import main
from policies import DiffusionPolicy

REPOSITORY = Path(__file__).parents[3]
DEPTH_OVERRIDES = [
    "task=dubins",
    "task.env=depth_dubins:DepthDubins-v0",
    "task.ground_truth=null",
    "size=tiny",
    "workers=1",
    "evaluate.filters=[none,cbf]",
]
DEPTH_DUBINS = """
import gymnasium as gym, numpy as np
from gymnasium.spaces import Box, Dict

class DepthDubins(gym.ObservationWrapper):
    metadata = {"render_modes": []}

    def __init__(self, image_size=32):
        super().__init__(gym.make("latentcbf/Dubins-v0", image_size=image_size).unwrapped)
        depth = Box(0, np.inf, (image_size, image_size), np.float32)
        self.observation_space = Dict(depth=depth, proprio=self.env.observation_space["proprio"])

    def observation(self, observation):
        depth = np.float32(0.5 + observation["image"] @ [0.002, 0.003, 0.001])
        depth[0, :2] = np.nan, np.inf
        return {"depth": depth, "proprio": observation["proprio"]}

if "DepthDubins-v0" not in gym.registry:
    gym.register("DepthDubins-v0", DepthDubins, max_episode_steps=200, disable_env_checker=True)
"""


@pytest.fixture(scope="module")
def depth_run(tmp_path_factory):
    """The directory of a finished tiny run on Dubins with a depth camera."""
    directory = tmp_path_factory.mktemp("depth")
    (directory / "depth_dubins.py").write_text(DEPTH_DUBINS)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(directory)
        assert main(["run", *DEPTH_OVERRIDES, f"run_dir={directory / 'run'}"]) == 0
        yield directory / "run"


def test_a_simulator_with_depth_is_recorded_and_trains_a_policy(collect_episode, depth_run):
    frames = EpisodeStore(depth_run / "episodes/demos").load(0).observations["depth"]
    assert frames.shape[1:] == (32, 32, 1) and frames.dtype == np.float32 and not frames[:, 0, :2].any()
    policy, shapes = DiffusionPolicy.load(depth_run / "policy"), set()

    def act(observation):
        shapes.add(observation["depth"].shape)
        return policy.act(observation)

    episode = collect_episode(
        gym.make("DepthDubins-v0"), SimpleNamespace(reset=policy.reset, act=act), 0, max_episode_steps=3
    ).episode
    assert shapes == {(32, 32)} and np.isfinite(episode.actions).all()


def test_a_depth_task_runs_from_collection_to_export(run_cli, depth_run):
    for command in ("audit", "export"):
        run_cli(command, *DEPTH_OVERRIDES, f"run_dir={depth_run}")
    safety_filter, env = SafetyFilter.load(depth_run / "filter"), gym.make("DepthDubins-v0")
    exported = runpy.run_path(REPOSITORY / "examples/onnx_filter.py")["OnnxFilter"](str(depth_run / "filter.onnx"))
    assert exported.shapes["depth"] == [1, 32, 32, 1] and exported.dtypes["depth"] == np.float32
    (observation, _), nominal, causes = env.reset(seed=0), np.float32([0.3]), []
    for t in range(8):
        if t in (3, 5):
            observation["depth"][:] = np.nan if t == 3 else 0
        decision, (action, status) = safety_filter(observation, nominal), exported(observation, nominal)
        assert status == decision.status and np.allclose(action, decision.action, atol=1e-4)
        causes.append(decision.cause)
        observation, *_ = env.step(action)
    assert causes == ["", "", "", "non-finite observation", "", "camera covered or badly lit", "", ""]

    envs = VectorSafetyWrapper(gym.make_vec("DepthDubins-v0", 2, "sync"), safety_filter)
    envs.reset(seed=0)
    assert [decision.cause for decision in envs.step(np.zeros((2, 1)))[4]["safety"]] == ["", ""]
