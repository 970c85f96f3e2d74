"""The split of imported episodes."""

import json

import numpy as np

from latentcbf import EpisodeWriter
from pipelines.config.loader import compose_config
from pipelines.config.schema import validate_config
from pipelines.engine.runner import open_run, run_stage_if_stale
from pipelines.stages.registry import create_run


def test_a_copy_of_an_episode_is_in_no_set(tmp_path):
    with EpisodeWriter(tmp_path, absolute=[]) as writer:
        for index in range(24):
            rng = np.random.default_rng(index % 12)
            observation = {"image": rng.integers(256, size=(16, 16, 3), dtype=np.uint8), "proprio": np.zeros(1)}
            for _ in range(5):
                writer.step(observation, rng.uniform(-1, 1, 2), failure=False)
            writer.end(observation, failure=index % 2 == 0)
    run = create_run(validate_config(compose_config(["task=own", "size=tiny", f"run_dir={tmp_path}"])), tmp_path)
    with open_run(run):
        run_stage_if_stale(run, run.stages["split"])
    split = json.loads((tmp_path / "split" / "split.json").read_text())
    assert sorted(index for indices in split.values() for index in indices) == [*range(12)] and all(split.values())
