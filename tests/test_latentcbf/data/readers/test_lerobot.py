"""LeRobot datasets whose metadata disagrees with their files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from latentcbf.data.action_evidence import ActionSample
from latentcbf.data.action_hints import list_tracking_hints
from latentcbf.errors import DataError

FIXTURES = Path(__file__).parents[3] / "fixtures"
FRONT = "observation.images.front"
VIDEO = f"videos/chunk-000/{FRONT}/episode_000001.mp4"


@pytest.fixture(params=["v2", "v3"])
def source(request, tmp_path):
    return shutil.copytree(FIXTURES / f"lerobot-{request.param}", tmp_path / "logs")


only_v2 = pytest.mark.parametrize("source", ["v2"], indirect=True)


def update_info(source, **fields):
    path = source / "meta" / "info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def edit_tables(source, edit, pattern="data/*/*.parquet"):
    for path in source.glob(pattern):
        pq.write_table(edit(pq.read_table(path)), path)


def replace_column(table, key, values):
    return table.drop_columns(key).append_column(key, pa.array(values))


def assert_aligned(episodes, lengths=(9, 12, 7)):
    """The fixtures encode the episode index in the red channel, and the step in the green channel."""
    assert [*map(len, episodes)] == [*lengths]
    for episode in episodes:
        indices = np.rint((episode.observations["front"].mean(axis=(1, 2))[:, :2] - 40) / 16)
        assert indices.tolist() == [[int(episode.name[-6:]), step] for step in range(len(episode))]
        assert np.array_equal(episode.observations["proprio"], indices)


@pytest.mark.parametrize(
    "fields",
    [
        {"video_path": None, "data_path": "data/{chunk}/{episode_index}.parquet"},
        {"chunks_size": 0, "total_episodes": 7, "fps": 10},
        {"chunks_size": 1, "codebase_version": "v3.0", "video_path": "videos/{video_key}.mp4"},
    ],
)
def test_files_override_wrong_metadata(source, read_episodes, fields):
    update_info(source, **fields)
    assert_aligned(read_episodes(source)[1])


@pytest.mark.parametrize(
    "edit",
    [
        lambda table: table.drop_columns(["frame_index", "timestamp"]),
        lambda table: table.take(np.arange(len(table))[::-1]),
        lambda table: replace_column(table, "timestamp", table["timestamp"].to_numpy() + 1 / 30),
        lambda table: replace_column(table, "timestamp", (np.arange(len(table)) // 2) / 15),
        lambda table: table.append_column("events", pa.array([[1] * (row % 3) for row in range(len(table))])),
    ],
    ids=["no index", "reversed", "lead", "jitter", "ragged"],
)
def test_rows_stay_aligned_with_frames(source, read_episodes, edit):
    edit_tables(source, edit)
    assert_aligned(read_episodes(source)[1])


@only_v2
def test_timestamps_select_frames_of_a_longer_video(source, read_episodes):
    edit_tables(source, lambda table: table.slice(0, 6))
    assert_aligned(read_episodes(source)[1], [6, 6, 6])


@only_v2
@pytest.mark.parametrize("content", [None, b"", b"version https://git-lfs.github.com/spec/v1"])
def test_a_partial_download_supplies_its_complete_episodes(source, read_episodes, content):
    (source / VIDEO).unlink() if content is None else (source / VIDEO).write_bytes(content)
    (source / "meta" / "episodes.jsonl").unlink()
    importer, episodes = read_episodes(source)
    assert_aligned(episodes, [9, 7])
    assert "episode_000001.mp4" in importer.dataset.skipped["episode_000001"]
    assert len(read_episodes(source, cameras="observation.images.side")[1]) == 3


@only_v2
def test_skipped_episodes_are_listed_and_keep_their_label_indices(source, run_cli, tmp_path):
    for index in (0, 1):
        (source / f"data/chunk-000/episode_00000{index}.parquet").unlink()
    (labels := tmp_path / "labels.csv").write_text("episode,failure_step\n0,8\n2,3\n")
    output = run_cli("import", f"source={source}", f"run_dir={tmp_path / 'run'}", f"labels={labels}")
    assert json.loads((tmp_path / "run" / "episodes" / "summary.json").read_text())["first_failure"] == [3]
    assert "Skipped episode_000000 to episode_000001 (2)" in output and "Added 1 episodes" in output


def test_a_camera_without_videos_is_omitted(source, read_episodes):
    shutil.rmtree(source / "videos")
    importer, episodes = read_episodes(source)
    assert [*importer.spec.cameras] == ["side"] and len(episodes) == 3 and f"camera {FRONT}" in importer.dataset.skipped
    with pytest.raises(DataError, match=r"has no videos.*\.mp4"):
        read_episodes(source, cameras=FRONT)


@pytest.mark.parametrize("pattern", ["videos/**/*.mp4", "data/*/*.parquet", "meta/info.json"])
def test_a_truncated_file_is_named_in_one_line(source, read_episodes, pattern):
    path = sorted(source.glob(pattern))[-1]
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(DataError, match=path.name) as error:
        read_episodes(source)
    assert "\n" not in str(error.value)


@only_v2
def test_a_video_with_too_few_frames_is_named(source, read_episodes):
    shutil.copy(source / VIDEO.replace("1.mp4", "2.mp4"), source / VIDEO)
    with pytest.raises(DataError, match=r"episode_000001\.mp4 must have a frame for each of 12 rows.*got 7 frames"):
        read_episodes(source)


@pytest.mark.parametrize("source", ["v3"], indirect=True)
def test_episode_outcomes_are_columns(source, read_episodes):
    outcomes = pa.array(["success", "failure", "success"])
    edit_tables(source, lambda table: table.append_column("outcome", outcomes), "meta/episodes/*/*.parquet")
    dataset = read_episodes(source)[0].dataset
    assert [dataset.read_columns(index)["episode_metadata/success"][0] for index in range(3)] == [True, False, True]


@pytest.mark.parametrize(
    ("name", "action", "kind"), [("kLeftElbow", 0.41, "target"), ("kLeftElbow", 0.01, None), ("x", 0.41, None)]
)
def test_a_joint_that_stays_near_its_command_is_a_target(name, action, kind):
    sample = ActionSample([np.full((9, 1), action)], [np.full((9, 1), 0.4)], [f"observation.state[{name}]"])
    assert [hint and hint.kind for hint in list_tracking_hints([name], sample)] == [kind]
