"""`latentcbf import`: every format must keep frame t, action t and label t aligned."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr

from latentcbf.data.imported_store import ImportedEpisodeStore
from latentcbf.data.importer import Importer

FIXTURES = Path(__file__).parents[2] / "fixtures"
EXTERNAL_DATA = Path(__file__).parents[4] / "shared" / "data"
EPISODES = [(9, 4), (12, None), (7, 6)]  # frame count and first failed step


def make_columns(episode, size=(24, 40)):
    """Return frames, proprioception, actions and labels whose values encode the episode and step indices."""
    length, first_failure = EPISODES[episode % 3]
    t, episode_column = np.arange(length), np.full(length, episode)
    colours = np.stack([16 * episode_column + 40, 16 * t + 40, np.full(length, 128)], axis=1).astype(np.uint8)
    frames = np.tile(colours[:, None, None], (1, *size, 1))
    return (
        frames,
        np.stack([episode_column, t], axis=1),
        np.stack([episode_column, t + 0.5], axis=1),
        t >= (first_failure or length),
    )


def write_robomimic(path, count=3, next_obs=False, **extra_label_columns):
    with h5py.File(path, "w") as file:
        for episode in range(count):
            (frames, proprio, actions, failure), demo = make_columns(episode), file.create_group(f"data/demo_{episode}")
            rows = slice(-1) if next_obs else slice(None)
            demo.update(
                {"actions": actions[rows], "failure": failure, "dones": np.ones(len(actions)), "states": proprio}
            )
            for key, array in {"cam": frames, "robot0_eef_pos": proprio, "object": proprio + 9}.items():
                demo[f"obs/{key}"] = array[rows]
                if next_obs:
                    demo[f"next_obs/{key}"] = array[1:]
            demo.update(dict.fromkeys(extra_label_columns, failure))
    return path


def write_latentcbf(path):
    with h5py.File(path, "w") as file:
        for episode in range(3):
            frames, proprio, actions, failure = make_columns(episode)
            columns = {"observations": frames, "actions": actions[:-1], "failures": failure[1:], "proprio": proprio}
            file.create_group(f"trajectories/trajectory_{episode:04d}").update(columns)
    return path


def write_zarr(path, scale=1.0):
    group, columns = zarr.open_group(path, mode="w", zarr_format=2), zip(*map(make_columns, range(3)), strict=True)
    frames, *vectors = map(np.concatenate, columns)
    frames = np.float32(scale * frames.transpose(0, 3, 1, 2))
    for key, array in zip(("img", "agent_pos", "action", "failure"), (frames, *vectors), strict=True):
        group.create_array(f"data/{key}", data=array, chunks=(5, *array.shape[1:]))
    group["meta/episode_ends"] = np.cumsum([length for length, _ in EPISODES])
    return path


SOURCES = {
    "robomimic": lambda path: write_robomimic(path, count=12),  # demo_10 sorts before demo_2 as text
    "robomimic with next_obs": lambda path: write_robomimic(path, next_obs=True),
    "latentcbf": write_latentcbf,
    "zarr": write_zarr,
    "zarr from 0 to 1": lambda path: write_zarr(path, 1 / 255),
    "zipped zarr": lambda path: Path(shutil.make_archive(path, "zip", write_zarr(path))),
    "lerobot v2": lambda path: FIXTURES / "lerobot-v2",
    "lerobot v3": lambda path: FIXTURES / "lerobot-v3",
}


def read_files(source):
    paths = [source] if source.is_file() else source.rglob("*")
    return {path: path.read_bytes() for path in paths if path.is_file()}


def read_summary(import_directory):
    return json.loads((import_directory / "episodes" / "summary.json").read_text())


def assert_aligned(import_directory):
    store = ImportedEpisodeStore.find_in(import_directory)
    assert read_summary(import_directory)["first_failure"] == [EPISODES[index % 3][1] for index in range(len(store))]
    for index in range(len(store)):
        episode, (frames, proprio, actions, failure) = store.load(index), make_columns(index, (1, 1))
        assert np.array_equal(episode.observations["proprio"], proprio)
        assert np.array_equal(episode.actions, actions[:-1]) and np.array_equal(episode.failure, failure)
        for camera in store.spec.cameras:
            assert np.abs(episode.observations[camera].astype(int) - frames).max() < 7  # video is lossy


@pytest.fixture
def import_directory(tmp_path):
    return tmp_path / "my rün, ${x}"


@pytest.mark.parametrize("source_name", SOURCES)
def test_frames_actions_and_labels_are_aligned(run_cli, tmp_path, import_directory, source_name, monkeypatch):
    monkeypatch.setattr("latentcbf.data.frames.READ_BATCH_BYTES", 4 * 24 * 40 * 3 * 5)  # forces several batches
    source = SOURCES[source_name](tmp_path / "lögs, v1")
    original_files = read_files(source)
    run_cli("import", f"source={source}", f"run_dir={import_directory}")
    assert_aligned(import_directory)
    assert read_files(source) == original_files and (import_directory / "episodes" / "contact_sheet.png").exists()


@pytest.mark.skipif(not EXTERNAL_DATA.exists(), reason="requires the external datasets")
def test_original_latentcbf_dataset(run_cli, import_directory):
    run_cli("import", f"source={EXTERNAL_DATA / 'latentcbf_dubins.h5'}", f"run_dir={import_directory}")
    assert read_summary(import_directory)["first_failure"] == [20, 22, None, None, None, None, 21, 36, 37, None, 27, 34]
    episode = ImportedEpisodeStore.find_in(import_directory).load(6)
    with h5py.File(EXTERNAL_DATA / "latentcbf_dubins.h5") as file:
        assert np.array_equal(episode.observations["image"], file["trajectories/trajectory_0006/observations"])
    heading = np.unwrap(np.arctan2(*episode.observations["proprio"].T[::-1]))
    assert np.allclose(np.diff(heading), 0.05 * episode.actions[:, 0], atol=1e-4)


@pytest.mark.skipif(not EXTERNAL_DATA.exists(), reason="requires the external datasets")
def test_push_t_dataset(run_cli, import_directory):
    run_cli(
        "import",
        f"source={EXTERNAL_DATA / 'pusht_first8.zarr'}",
        f"run_dir={import_directory}",
        "robot.proprio=[state:0:2]",
    )
    store, data = (
        ImportedEpisodeStore.find_in(import_directory),
        zarr.open_group(EXTERNAL_DATA / "pusht_first8.zarr", mode="r"),
    )
    rows, episode = slice(*data["meta/episode_ends"][2:4].tolist()), store.load(3)
    assert np.array_equal(episode.observations["img"], data["data/img"][rows])
    assert np.array_equal(episode.observations["proprio"], data["data/state"][rows][:, :2])
    assert np.array_equal(episode.actions, data["data/action"][rows][:-1])
    assert store.spec.absolute_actions == [0, 1] and not any(read_summary(import_directory)["labelled"])


def test_privileged_state_is_reported_and_not_imported(run_cli, tmp_path, import_directory):
    output = run_cli("import", f"source={write_robomimic(tmp_path / 'a')}", f"run_dir={import_directory}")
    assert (
        "obs/object" in output.partition("not used")[2]
        and ImportedEpisodeStore.find_in(import_directory).spec.proprio_size == 2
    )


def test_an_ambiguous_or_wrong_key_lists_the_options(run_cli, tmp_path, import_directory):
    arguments = "import", f"source={write_robomimic(tmp_path / 'a', failed=True)}", f"run_dir={import_directory}"
    message = run_cli(*arguments, fails=True)
    assert (
        "robot.failure must be set, because the columns ['failed', 'failure'] all match" in message
        and "failed ()" in message
    )
    assert "obs/cam (24, 40, 3)" in run_cli(*arguments, "robot.cameras=[wrist]", fails=True)
    run_cli(*arguments, "robot.failure=failed")


def test_imports_append_and_skip_duplicates(run_cli, tmp_path, import_directory):
    run_cli("import", f"source={write_robomimic(tmp_path / 'a')}", f"run_dir={import_directory}")
    assert "Added 2 episodes; 3 were" in run_cli(
        "import", f"source={write_robomimic(tmp_path / 'b', 5)}", f"run_dir={import_directory}"
    )
    assert_aligned(import_directory)
    assert ImportedEpisodeStore.find_in(import_directory).spec.action_high[0] == 4
    assert "give another run_dir" in run_cli(
        "import", f"source={write_latentcbf(tmp_path / 'c')}", f"run_dir={import_directory}", fails=True
    )


@pytest.mark.parametrize("fault", ["NaN", "short", "missing", "interrupt", "labels"])
def test_failed_import_leaves_the_store_unchanged(run_cli, tmp_path, import_directory, fault, monkeypatch, capsys):
    run_cli("import", f"source={write_robomimic(tmp_path / 'a')}", f"run_dir={import_directory}")
    original_files, arguments = (
        read_files(import_directory / "episodes"),
        [f"source={write_robomimic(tmp_path / 'b', 6)}", f"run_dir={import_directory}"],
    )
    with h5py.File(tmp_path / "b", "r+") as file:
        demo = file["data/demo_5"]
        if fault == "NaN":
            demo["actions"][2] = np.nan
        elif fault in ("short", "missing"):
            frames = demo.pop("obs/cam")[:-2]
            demo.update({"obs/cam": frames} if fault == "short" else {})
    if fault == "interrupt":
        read_episode = Importer._read_episode

        def interrupt_at_demo_5(self, columns, name):
            if name == "demo_5":
                raise KeyboardInterrupt
            return read_episode(self, columns, name)

        monkeypatch.setattr(Importer, "_read_episode", interrupt_at_demo_5)
    if fault == "labels":
        (tmp_path / "labels.csv").write_text("episode,failure_step\ndemo_5,99\n")
        arguments.append(f"labels={tmp_path / 'labels.csv'}")
    message = run_cli("import", *arguments, fails=130 if fault == "interrupt" else 1)
    assert {"interrupt": "interrupted", "labels": "line 2"}.get(fault, "demo_5") in message
    assert read_files(import_directory / "episodes") == original_files and not (import_directory / ".incoming").exists()


def test_an_episode_that_is_not_listed_is_unlabelled(run_cli, tmp_path, import_directory):
    (labels := tmp_path / "labels.csv").write_text("episode,failure_step\n1,3\n2,\n")
    run_cli("import", f"source={write_robomimic(tmp_path / 'a')}", f"labels={labels}", f"run_dir={import_directory}")
    assert (read_summary(import_directory)["first_failure"], read_summary(import_directory)["labelled"]) == (
        [None, 3, None],
        [False, True, True],
    )
    labels.write_text("episode,failure_step\ndemo_0,0\n")
    run_cli("import", f"labels={labels}", f"run_dir={import_directory}")
    assert read_summary(import_directory)["first_failure"] == [0, 3, None]


@pytest.mark.parametrize("name", ["notes.txt", "."])
def test_unknown_format_lists_the_supported_formats(run_cli, tmp_path, import_directory, name):
    (directory := tmp_path / "logs").mkdir()
    (directory / "notes.txt").write_text("text")
    write_robomimic(directory / "demos.h5")
    message = run_cli("import", f"source={directory / name}", f"run_dir={import_directory}", fails=True)
    assert all(name in message for name in ("LeRobot", "zarr", "RLDS", "ALOHA", "HDF5", "MCAP"))
    assert ("give one of demos.h5" in message) == (name == ".")
