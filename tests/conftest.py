import os
import shutil
from functools import cache

import gymnasium as gym
import pytest
import torch
from filelock import FileLock

from latentcbf import SafetyFilter
from latentcbf.backends.graph_cache import CACHE_DIRECTORY_VARIABLE
from latentcbf.data.spec_inference import RobotConfig
from pipelines.cli import main
from pipelines.simulation.environment import build_robot_spec
from pipelines.simulation.rollout import run_episode


def pytest_configure(config):
    """Use one thread, because pytest-xdist starts one process for each core. The processes share one graph cache."""
    os.environ[CACHE_DIRECTORY_VARIABLE] = str(config.rootpath / ".pytest_cache" / "latentcbf")
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def dubins_env():
    return gym.make("latentcbf/Dubins-v0")


@pytest.fixture
def bag_env():
    return gym.make("latentcbf/BagLift-v0")


@pytest.fixture(scope="session")
def load_pretrained():
    """Return a function that gives a pretrained filter with an initial state. Each setting is compiled once."""
    load = cache(SafetyFilter.load)
    return lambda task, **settings: load(f"pretrained:{task}", **settings).copy()


@pytest.fixture
def dubins_filter(load_pretrained):
    return load_pretrained("dubins")


@pytest.fixture
def bag_filter(load_pretrained):
    return load_pretrained("bag")


@pytest.fixture
def collect_episode():
    return lambda env, *arguments, **keywords: run_episode(
        env, build_robot_spec(env, RobotConfig()), *arguments, **keywords
    )


@pytest.fixture
def run_cli(capsys):
    """Return a function that runs a command and returns its output; with `fails`, its error message."""

    def run_command(*arguments, fails=False):
        exit_status = main([str(argument) for argument in arguments])
        output, error = capsys.readouterr()
        assert exit_status == fails, error
        return error.splitlines()[-1] if fails else output

    return run_command


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    """A tiny Dubins run, which the workers of pytest-xdist share. Tests that change it use `run_directory`."""
    base_directory = tmp_path_factory.getbasetemp()
    directory = (base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory) / "finished"
    with FileLock(directory.with_suffix(".lock")):
        if not (directory / "report").exists():
            assert main(["run", "task=dubins", "size=tiny", f"run_dir={directory}"]) == 0
    return directory


@pytest.fixture
def dino_directory(tmp_path):
    """A small DINOv2 with random weights, in a directory."""
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=16, num_hidden_layers=5, num_attention_heads=2, image_size=56)
    Dinov2Model(config).save_pretrained(tmp_path / "mön dino")
    return tmp_path / "mön dino"


@pytest.fixture
def run_directory(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "my rün, (copy)")
