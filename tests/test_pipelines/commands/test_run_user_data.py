"""`latentcbf run` on a user's logs, policy or simulator."""

import json
import re
import shutil

import gymnasium as gym
import numpy as np
import pytest

from latentcbf import EpisodeWriter, SafetyFilter
from latentcbf.data.imported_store import ImportedEpisodeStore
from pipelines.cli import main

POLICY = """
import numpy as np
class Policy:
    def reset(self): pass
    def act(self, observation): return np.zeros(1)
    def plan(self, observation, n): return np.zeros((n, 8, 1))
"""
SIMULATOR = """
import gymnasium as gym, numpy as np
from gymnasium.spaces import Box, Dict

class Slider(gym.Env):
    action_space = Box(0, 100, (1,))
    cameras = Dict(top=Box(0, 255, (20, 150, 3), np.uint8))
    observation_space = Dict(pixels=cameras, pos=Box(0, 100, (1,)), privileged=Box(0, 1, (4,)))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(10, 50, 1)
        return self.get_observation(), {}

    def step(self, action):
        self.x = action
        return self.get_observation(), 0, False, False, {"failure": self.x[0] > 70, "is_success": self.x[0] > 60}

    def get_observation(self):
        image = np.zeros((20, 150, 3), np.uint8)
        image[:, : int(1.5 * self.x[0])] = 255
        return {"pixels": {"top": image}, "pos": np.float32(self.x), "privileged": np.ones(4, np.float32)}

if "Slider-v0" not in gym.registry:
    gym.register("Slider-v0", Slider, max_episode_steps=25)

def act(observation):
    return observation["pos"] + 2
"""


def record_episodes(directory, episode_count=16, max_turn_rate=0.5, start_y_positions=(0.65, 1.4)):
    env, rng = gym.make("latentcbf/Dubins-v0", image_size=32), np.random.default_rng(0)
    with EpisodeWriter(directory) as writer:
        for episode in range(episode_count):
            observation, info = env.reset(seed=episode, options={"state": [-0.8, start_y_positions[episode % 2], 0]})
            for action in rng.uniform(-max_turn_rate, max_turn_rate, (20, 1)):
                writer.step(observation, action, info["failure"])
                observation, *_, info = env.step(action)
            writer.end(observation)
    return directory


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    directory = record_episodes(tmp_path_factory.mktemp("own") / "run")
    assert main(["run", "size=tiny", f"run_dir={directory}"]) == 0
    return directory


@pytest.fixture
def rerun_stages(run_cli, trained_run, tmp_path):
    """Return a function that runs a command on a copy of `trained_run` and returns the names of the executed stages."""
    directory = shutil.copytree(trained_run, tmp_path / "run")

    def run_command(*overrides, command="run"):
        output = run_cli(command, "size=tiny", f"run_dir={directory}", *overrides)
        return re.findall(r"^(\w+): done", output, re.MULTILINE)

    return run_command


def test_logs_produce_a_filter_and_a_report_on_the_test_split(trained_run):
    split, report = (
        json.loads((trained_run / name).read_text()) for name in ("split/split.json", "report/report.json")
    )
    assert sorted(index for part in split.values() for index in part) == [*range(16)]
    assert report["audit"]["episodes"] == len(split["test"]) == 2 and report["audit"]["failing"] == 1
    observation = {
        key: array[0] for key, array in ImportedEpisodeStore.find_in(trained_run).load(0).observations.items()
    }
    assert abs(SafetyFilter.load(trained_run / "filter")(observation, [9]).action) <= 0.5  # the data's bounds


def test_new_labels_repeat_every_stage_that_learned_from_them(rerun_stages, tmp_path):
    assert rerun_stages() == []
    store = ImportedEpisodeStore.find_in(tmp_path / "run")
    index, step = next((i, x.first_failure) for i, x in enumerate(store.list_metadata()) if x.first_failure)
    store.update_labels({index: step})
    assert rerun_stages() == []
    store.update_labels({index: step + 1})  # the split stays the same
    assert {"split", "vision", "world_model", "margin", "critic", "filter", "report"} <= {*rerun_stages()}


def test_a_given_policy_replaces_the_logged_actions(rerun_stages, tmp_path):
    (policy := tmp_path / "my policy.py").write_text(POLICY)
    assert rerun_stages(f"policy={policy}")[:3] == ["plans", "critic", "nominal_value"]
    policy.write_text(POLICY.replace("zeros", "ones"))
    assert rerun_stages(f"policy={policy}", command="train-critic")[0] == "plans"


@pytest.mark.parametrize(
    ("recording_options", "size", "message"),
    [
        ({"episode_count": 6}, "cpu", "at least 20 episodes and 1,000 frames, got 6 and 126: collect more"),
        ({"episode_count": 50}, "cpu", "collect 23 more failures, or accept calibrate.risk=0.1"),
        ({"start_y_positions": (1.4, 1.4)}, "cpu", "collect episodes in which the robot fails"),
        ({"max_turn_rate": 0}, "tiny", "no variety, so their effect cannot be learned: collect"),
    ],
)
def test_insufficient_data_error_states_what_to_collect(run_cli, tmp_path, recording_options, size, message):
    assert message in run_cli(
        "run", f"size={size}", f"run_dir={record_episodes(tmp_path, **recording_options)}", fails=True
    )
    assert not (tmp_path / "vision").exists()
    assessment = json.loads((tmp_path / "report" / "report.json").read_text())["assessment"]
    assert not assessment["deployable"] and message in assessment["reasons"][0]


def test_any_gymnasium_environment_is_a_task_through_config_alone(run_cli, tmp_path):
    (tmp_path / "slider.py").write_text(SIMULATOR)
    (tmp_path / "slider.yaml").write_text("task: {env: 'slider:Slider-v0'}\nrobot: {proprio: [pos]}\n")
    arguments = "run", f"task={tmp_path / 'slider.yaml'}", "size=tiny", f"run_dir={tmp_path / 'run'}"
    assert "give policy=" in run_cli(*arguments, fails=True)
    arguments += (f"policy={tmp_path / 'slider.py'}",)
    assert "robot.absolute=true" in run_cli(*arguments, fails=True)
    run_cli(*arguments, "robot.absolute=true", "play.episodes=80", "evaluate.filters=[none,cbf]")
    assert json.loads((tmp_path / "run" / "report" / "report.json").read_text())["filters"]["cbf"]["episodes"] == 2

    safety_filter = SafetyFilter.load(tmp_path / "run" / "filter")
    observation, _ = gym.make("Slider-v0").reset(seed=0)
    assert safety_filter.spec.shapes == {"pixels.top": (20, 150, 3), "proprio": (1,)}
    assert abs(safety_filter(observation, [100]).action - observation["pos"]) < 9  # the environment's own keys work
