"""`latentcbf adapt`."""

import json
from dataclasses import replace
from pathlib import Path

import h5py
import torch

from latentcbf import EpisodeWriter
from latentcbf.data.imported_store import ImportedEpisodeStore
from latentcbf.data.store import EpisodeStore
from latentcbf.models.checkpoint import FilterCheckpoint
from latentcbf.training.replay_sample import load_replay_sample


def test_adapt_fine_tunes_a_copy_and_compares_it_with_the_initial_filter(run_cli, run_directory, monkeypatch):
    monkeypatch.setattr("pipelines.evaluation.assessment.check_regression", lambda *outcomes: ["it is worse"])
    arguments = "adapt", "task=dubins", "size=tiny", "evaluate.filters=[none,cbf]", f"run_dir={run_directory}"
    arguments += "report.videos=0", "task.ground_truth=null", "adapt.rehearsals=0"
    directories = run_directory, run_directory / "adapted"
    initial_config = (run_directory / "filter" / "config.json").read_text()
    assert "Keep the initial filter" in run_cli(*arguments)

    assert (run_directory / "filter" / "config.json").read_text() == initial_config
    old, new = (FilterCheckpoint.load(directory / "filter").safety_model for directory in directories)
    assert new.margin.fingerprint == old.margin.fingerprint
    assert new.context.initial_statistics.any() and not old.context.initial_statistics.any()
    row_counts = [len(load_replay_sample(str(directory / "filter"), "train")) for directory in directories]
    assert row_counts[0] < row_counts[1]  # the initial episodes are replayed beside the new ones
    old_thresholds, new_thresholds = (FilterCheckpoint.load(x / "filter").thresholds for x in directories)
    assert new_thresholds.value_threshold == old_thresholds.value_threshold and not new_thresholds.curve
    change = new.world_model.dynamics.predictor.cell.weight_hh - old.world_model.dynamics.predictor.cell.weight_hh
    assert 0 < change.abs().max() < 0.02

    original, adapted = (json.loads((x / "report" / "report.json").read_text())["filters"] for x in directories)
    assert [*adapted] == ["none", "cbf", "initial"]
    assert adapted["initial"]["override_all"] == original["cbf"]["override_all"] != adapted["cbf"]["override_all"]
    monkeypatch.setattr("pipelines.commands.adapt.run_stale_stages", lambda run, stages: None)  # skips the checks
    assert "not deployable" in run_cli(*arguments, "calibrate.check=true", fails=True)


def adapt_earlier_filter(run_cli, run_directory, fixture_name, source):
    """Return the command's output and the new filter, after checking that it has the initial filter's encoder."""
    initial_directory = Path(__file__).parents[2] / "fixtures" / fixture_name / "filter"
    settings = "task=dubins", "size=tiny", "evaluate.filters=[none]", "report.videos=0", "task.ground_truth=null"
    settings += "task.arguments.speed=1.3", "task.arguments.max_episode_steps=30", "filter.jolt=0"
    output = run_cli("adapt", *settings, source, f"filter={initial_directory}", f"run_dir={run_directory}")
    initial, adapted = map(FilterCheckpoint.load, (initial_directory, run_directory / "adapted" / "filter"))
    torch.testing.assert_close(
        *(x.safety_model.world_model.encoder.state_dict() for x in (initial, adapted)), rtol=0, atol=0
    )
    return output, adapted


def test_adapt_in_closed_loop_keeps_the_encoder_of_format_3(run_cli, tiny_run, tmp_path):
    _, adapted = adapt_earlier_filter(run_cli, tmp_path, "format-3/run", f"policy={tiny_run / 'policy'}")
    assert adapted.thresholds.curve_source == "closed_loop"


def test_adapt_accepts_a_run_directory_and_keeps_the_encoder_of_format_1(run_cli, run_directory):
    output, adapted = adapt_earlier_filter(run_cli, run_directory, "format-1", f"source={run_directory}")
    assert adapted.thresholds.curve_source == "imagination"
    assert "Added 57 episodes" in output and "Assessment: " in output  # 50 exploration, 5 unfiltered, 2 filtered
    assert "audit" in json.loads((run_directory / "adapted" / "report" / "report.json").read_text())


def test_adapt_accepts_the_output_of_an_episode_writer_with_its_labels(run_cli, run_directory, tmp_path):
    with EpisodeWriter(tmp_path / "logs") as writer:
        for index in range(30):
            episode = EpisodeStore(run_directory / "episodes" / "play").load(index)
            for step, action in enumerate(episode.actions):
                observation = {key: array[step] for key, array in episode.observations.items()}
                writer.step(observation, action, episode.failure[step])
            writer.end({key: array[-1] for key, array in episode.observations.items()}, episode.failure[-1])
    arguments = "size=tiny", f"source={tmp_path / 'logs'}"
    run_cli("adapt", *arguments, f"filter={run_directory / 'filter'}", f"run_dir={tmp_path / 'new'}")
    assert (tmp_path / "new" / "adapted" / "report" / "index.html").exists()
    ImportedEpisodeStore.find_in(tmp_path / "logs").update_labels({0: 1})
    assert "Added 0 episodes" in run_cli("import", *arguments, f"run_dir={tmp_path / 'new' / 'adapted'}")
    copied, original = (
        ImportedEpisodeStore.find_in(tmp_path / name).list_metadata() for name in ("new/adapted", "logs")
    )
    assert copied == [replace(metadata, origin="imported") for metadata in original]
    assert "never written to" in run_cli("import", *arguments, f"run_dir={tmp_path / 'logs'}", fails=True)


def test_adapt_accepts_a_dataset(run_cli, run_directory, tmp_path):
    with h5py.File(tmp_path / "new.h5", "w") as file:
        for index in range(30):
            episode = EpisodeStore(run_directory / "episodes" / "play").load(index)
            columns = {f"obs/{key}": array for key, array in episode.observations.items()}
            file.create_group(f"data/demo_{index}").update(
                columns | {"actions": episode.actions, "failure": episode.failure}
            )
    arguments = f"source={tmp_path / 'new.h5'}", f"filter={run_directory / 'filter'}", f"run_dir={tmp_path / 'new'}"
    assert "Learned from" in run_cli("adapt", "size=tiny", *arguments)
    assert FilterCheckpoint.load(tmp_path / "new" / "adapted" / "filter").spec.action_high == [2]
