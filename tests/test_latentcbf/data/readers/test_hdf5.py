"""ALOHA's files, LIBERO's offset, robomimic's next_obs, and episodes that differ from the first."""

import h5py
import numpy as np
import pytest

from latentcbf.data.readers import open_dataset
from latentcbf.errors import DataError

STEPS = np.arange(8.0)[:, None]


def write_file(path, arrays, group="/", **attributes):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(arrays)
        file[group].attrs.update(attributes)
    return path


def write_demos(path, demos, **attributes):
    arrays = {f"data/demo_{index}/{key}": x for index, demo in enumerate(demos) for key, x in demo.items()}
    return write_file(path, arrays, "data", **attributes)


def write_aloha(path, images, offset=0, **arrays):
    arrays |= {"observations/images/cam_high": images, "observations/qpos": STEPS + offset, "action": STEPS + 1}
    return write_file(path, arrays, sim=False, success=offset > 2)


@pytest.mark.parametrize("storage", ["raw", "padded", "strings", "ragged"])
def test_aloha_frames_have_the_recorded_channels(
    tmp_path, read_episodes, frames, identify_frames, encode_image, storage
):
    jpegs = [encode_image(frame[..., ::-1].copy()) for frame in frames]  # as cv2.imencode writes an RGB array
    images = {
        "raw": frames,
        "padded": np.uint8([[*jpeg.ljust(1000, b"\0")] for jpeg in jpegs]),
        "strings": np.array(jpegs),
        "ragged": np.array([*(np.frombuffer(x, np.uint8) for x in jpegs), None], h5py.vlen_dtype(np.uint8))[:-1],
    }[storage]
    for index in (10, 2):
        write_aloha(tmp_path / f"episode_{index}.hdf5", images, index)
    importer, episodes = read_episodes(tmp_path)
    assert [(x.name, x.observations["proprio"][0, 0]) for x in episodes] == [("episode_2", 2), ("episode_10", 10)]
    assert identify_frames(episodes[1].observations["cam_high"]) == [*range(8)]
    assert importer.spec.source_keys == {"cam_high": ["images/cam_high"], "proprio": ["qpos"]}
    reversed_frames = read_episodes(tmp_path, bgr=storage == "raw")[1][0].observations["cam_high"]
    assert identify_frames(reversed_frames[..., ::-1]) == [*range(8)]


@pytest.mark.parametrize(("speed", "kinds"), [(0, ["target"]), (1, ["target", "velocity", "velocity"])])
def test_a_moving_base_is_part_of_the_action(tmp_path, frames, speed, kinds, read_episodes):
    importer, _ = read_episodes(write_aloha(tmp_path / "episode_0.hdf5", frames, base_action=np.full((8, 2), speed)))
    assert importer.spec.action_size == len(kinds)
    with open_dataset(tmp_path) as importer.dataset:
        assert [hint.kind for hint in importer.list_kind_hints(importer.sample_actions())] == kinds


def test_aloha_lists_absent_files_and_names_damaged_ones(tmp_path, read_episodes, frames):
    content = write_aloha(tmp_path / "task" / "episode_0.hdf5", frames, 5).read_bytes()
    (path := tmp_path / "task" / "episode_1.hdf5").write_bytes(b"version https://git-lfs.github.com/spec/v1")
    with open_dataset(tmp_path) as dataset:
        assert (dataset.episode_names, [*dataset.skipped]) == (["task/episode_0"], ["task/episode_1"])
        assert dataset.read_columns(0)["episode_metadata/success"].tolist() == [True] * 8
    path.write_bytes(content[:2000])
    with pytest.raises(DataError, match=r"episode_1\.hdf5.*truncated"):
        read_episodes(tmp_path)


@pytest.mark.parametrize(("attributes", "first_action"), [({"bddl_file_name": "a.bddl"}, 1), ({}, 0)])
def test_only_libero_recordings_are_shifted(tmp_path, read_episodes, frames, attributes, first_action):
    demo = {"obs/agentview_rgb": frames, "obs/ee_pos": STEPS, "actions": STEPS}
    _, (episode,) = read_episodes(write_demos(tmp_path / "a.hdf5", [demo], **attributes))
    assert episode.actions[:, 0].tolist() == [*range(first_action, first_action + 7)]
    assert np.array_equal(episode.observations["proprio"], STEPS)


@pytest.mark.parametrize(("absent_key", "frame_count"), [("object", 8), ("proprio", 7), ("camera", 7)])
def test_next_obs_may_lack_a_key(tmp_path, read_episodes, frames, absent_key, frame_count):
    series = {"camera": frames, "proprio": STEPS, "object": STEPS, "failure": STEPS == 7}
    demo = {f"obs/{key}": x[:-1] for key, x in series.items()} | {"actions": STEPS[:-1]}
    demo |= {f"next_obs/{key}": x[1:] for key, x in series.items() if key != absent_key}
    _, (episode,) = read_episodes(write_demos(tmp_path / "a.hdf5", [demo]))
    assert np.array_equal(episode.observations["camera"], frames[:frame_count])
    assert (len(episode.observations["proprio"]), episode.first_failure) == (frame_count, frame_count - 1)


def test_intensity_scale_is_decided_for_each_episode(tmp_path, read_episodes, frames, monkeypatch):
    monkeypatch.setattr("latentcbf.data.frames.READ_BATCH_BYTES", 1)
    frames[:3] = 0
    demos = [{"obs/camera": x, "actions": STEPS} for x in (frames / 255, frames, frames.astype(float))]
    for episode in read_episodes(write_demos(tmp_path / "a.hdf5", demos))[1]:
        assert np.array_equal(episode.observations["camera"], frames)
    with pytest.raises(DataError, match=r"demo_0.*must be in \[0, 1\] or \[0, 255\]"):
        read_episodes(write_demos(tmp_path / "b.hdf5", [{"obs/camera": frames / 127 - 1, "actions": STEPS}]))


@pytest.mark.parametrize(("key", "settings"), [("failure", {}), ("crash", {"failure": "crash"})])
def test_labels_are_found_after_unlabelled_episodes(tmp_path, read_episodes, frames, key, settings):
    demo = {"obs/camera": frames, "actions": STEPS}
    _, episodes = read_episodes(write_demos(tmp_path / "a.hdf5", [demo, demo, demo | {key: STEPS > 4}]), **settings)
    assert [(x.labelled, x.first_failure) for x in episodes] == [(False, None), (False, None), (True, 5)]


@pytest.mark.parametrize(("key", "size"), [("obs/state", 1), ("obs/qpos", 1), ("obs/joint_pos", 1), ("states", 0)])
def test_robot_state_is_the_default_proprioception(tmp_path, read_episodes, frames, key, size):
    source = write_demos(tmp_path / "a.hdf5", [{"obs/camera": frames, "actions": STEPS, key: STEPS}])
    assert read_episodes(source)[0].spec.proprio_size == size
