"""Resumption after a killed process or a full disk."""

import json
import re

import numpy as np
from forked_process import start_process, wait_for_exit
from inject_crashes import repeat_with_crashes

from latentcbf import SafetyFilter
from latentcbf.data.store import EpisodeStore

SETTINGS = [
    *("task=dubins", "size=tiny", "trainer.accelerator=cpu", "workers=1", "task.ground_truth=null", "report.videos=0"),
    *("task.arguments.max_episode_steps=12", "play.episodes=15", "filter.jolt=0", "evaluate.filters=[none]"),
]


def test_a_run_survives_kills_and_a_full_disk_at_any_write(run_cli, tmp_path):
    run_directory, reference_directory, output_path = tmp_path / "mön run", tmp_path / "reference", tmp_path / "log"
    for command in ("collect-demos", "train-policy", "collect-rollouts"):
        run_cli(command, *SETTINGS, f"run_dir={reference_directory}")
    exit_status = wait_for_exit(start_process(repeat_with_crashes, run_directory, ["run", *SETTINGS], output_path))
    output = output_path.read_text("utf-8")
    assert exit_status == 0 and "Traceback" not in output, output[-3000:]
    messages = set(re.findall(r"^latentcbf: (.*)", output, re.MULTILINE))
    assert messages == {"[Errno 28] No space left on device; free disk space, and the same command resumes"}
    assert int(output.split()[-1]) > 10
    for index in range(15):
        actual, expected = (
            EpisodeStore(directory / "episodes" / "play").load(index)
            for directory in (run_directory, reference_directory)
        )
        assert np.array_equal(actual.observations["image"], expected.observations["image"])
    assert json.loads((run_directory / "report" / "report.json").read_text())["filters"]["none"]["episodes"] == 2
    assert SafetyFilter.load(run_directory / "filter").spec.action_size == 1 and not [*run_directory.rglob("*.partial")]
