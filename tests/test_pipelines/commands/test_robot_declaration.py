"""The robot specification of a run: metadata, declarations and their corrections."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from latentcbf import EpisodeWriter
from latentcbf.data.imported_store import ImportedEpisodeStore
from pipelines.engine.runner import run_stage_if_stale

FIXTURES = Path(__file__).parents[2] / "fixtures"
FRAMES = np.random.default_rng(0).integers(0, 255, (20, 16, 16, 3), dtype=np.uint8)


def make_actions(episode, size=2):
    return np.sin(0.15 * np.arange(20)[:, None] + np.arange(size) + episode)


def write_source(path, size=2, **attributes):
    with h5py.File(path, "w") as file:
        for episode in range(4):
            file.create_group(f"data/demo_{episode}").update(
                {"obs/cam": FRAMES, "actions": make_actions(episode, size)}
            )
        file["data"].attrs.update(attributes)
    return path


def load_spec(run_directory):
    return ImportedEpisodeStore.find_in(run_directory).spec


def test_an_ambiguous_import_writes_nothing_and_its_declaration_can_be_pasted_and_corrected(run_cli, tmp_path):
    run_directory = tmp_path / "run"
    arguments = "import", f"run_dir={run_directory}", f"source={write_source(tmp_path / 'a.h5')}"
    declaration = run_cli(*arguments, fails=True)
    assert not run_directory.exists()
    run_cli(*arguments, *declaration.split())
    run_cli(*arguments[:2], "robot.absolute=[1]", "robot.names=[speed,lift]", "robot.rate=15")
    assert "4 were already imported" in run_cli(*arguments)
    spec = load_spec(run_directory)
    assert (spec.action_kinds, spec.action_names, spec.control_rate) == (["velocity", "target"], ["speed", "lift"], 15)


@pytest.mark.parametrize(
    ("controller", "expected"),
    [
        ({"type": "OSC_POSE", "control_delta": True}, "velocity"),
        ({"type": "BASIC", "body_parts": {"right": {"type": "OSC_POSE", "input_type": "absolute"}}}, "target"),
    ],
)
def test_robomimic_controller_settings_are_read(run_cli, tmp_path, controller, expected):
    env_args = json.dumps({"env_kwargs": {"control_freq": 20, "controller_configs": controller}})
    run_cli("import", f"run_dir={tmp_path / 'run'}", f"source={write_source(tmp_path / 'a.h5', 7, env_args=env_args)}")
    spec = load_spec(tmp_path / "run")
    assert (spec.action_kinds, spec.control_rate) == ([expected] * 6 + ["binary"], 20)


@pytest.mark.parametrize("names", [["a.pos", "x.vel"], [["a.pos", "x.vel"]], {"motors": ["a.pos", "x.vel"]}])
def test_lerobot_names_and_rate_are_read(run_cli, tmp_path, names):
    info_path = shutil.copytree(FIXTURES / "lerobot-v2", tmp_path / "logs") / "meta" / "info.json"
    info = json.loads(info_path.read_text("utf-8"))
    info["features"]["action"]["names"] = names
    info_path.write_text(json.dumps(info), "utf-8")
    run_cli("import", f"run_dir={tmp_path / 'run'}", f"source={tmp_path / 'logs'}")
    spec = load_spec(tmp_path / "run")
    assert (spec.action_kinds, spec.control_rate) == (["target", "velocity"], info["fps"])


def test_a_stage_command_applies_a_correction_and_updates_the_earlier_stages(run_cli, tmp_path, monkeypatch):
    with EpisodeWriter(tmp_path, rate=10) as writer:
        for episode in range(16):
            for step, action in enumerate(make_actions(episode)):
                writer.step({"cam": FRAMES[step]}, action, failure=step > 10 and episode % 2)
            writer.end({"cam": FRAMES[0]})
    stage_names = []

    def run_only_split(run, stage):
        stage_names.append(stage.name)
        if stage.name == "split":
            run_stage_if_stale(run, stage)

    def run_stages(command, *overrides):
        stage_names.clear()
        run_cli(command, "size=tiny", f"run_dir={tmp_path}", *overrides)
        return json.loads((tmp_path / "split" / "spec.json").read_text("utf-8"))

    monkeypatch.setattr("pipelines.engine.scheduler.run_stage_if_stale", run_only_split)
    assert run_cli("run", "size=tiny", f"run_dir={tmp_path}", fails=True).startswith("robot.absolute=")
    assert run_stages("train-world-model", "robot.absolute=false")["absolute_actions"] == []
    assert run_stages("train-margin", "robot.absolute=true")["absolute_actions"] == [0, 1]
    assert stage_names == ["split", "vision", "features", "world_model", "margin"]
    assert run_stages("train-margin")["control_rate"] == 10 and stage_names == ["margin"]
    assert len(ImportedEpisodeStore.find_in(tmp_path)) == 16
