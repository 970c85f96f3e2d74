"""Recording episodes with `EpisodeWriter`."""

import json

import numpy as np
import pytest

from latentcbf import EpisodeWriter
from latentcbf.data.imported_store import ImportedEpisodeStore
from latentcbf.errors import DataError

FRAME_COUNT, SIZE = 6, (20, 24)
RGB = np.full((FRAME_COUNT, *SIZE, 3), 90, np.uint8)


def make_frames(dtype):
    """Return frames (T, H, W) that would change under rounding, clipping to 255 or float16."""
    values = np.random.default_rng(0).uniform(0.1, 1, (FRAME_COUNT, *SIZE))
    return ({"uint8": 255 * values, "uint16": 65535 * values}.get(dtype, 300 + values)).astype(dtype)


def assert_stored(run_directory, camera, frames):
    stored = ImportedEpisodeStore.find_in(run_directory).load(0).observations[camera]
    np.testing.assert_array_equal(stored, np.float32(frames)[..., None], strict=True)


def write_episode(run_directory, **observations):
    with EpisodeWriter(run_directory) as writer:
        for t in range(FRAME_COUNT - 1):
            writer.step({key: array[t] for key, array in observations.items()}, [0.1 * t])
        writer.end({key: array[-1] for key, array in observations.items()})
    return ImportedEpisodeStore.find_in(run_directory)


def test_writer_downscales_frames_and_stores_an_unfinished_episode(tmp_path):
    run_directory, lengths, first_failures = tmp_path / "my rün, ${x}", [9, 12, 7], [4, None, 6]
    with pytest.raises(RuntimeError), EpisodeWriter(run_directory) as writer:
        buffer = np.zeros((150, 200, 3), np.uint8)  # a camera driver reuses its buffer
        for index, (length, first_failure) in enumerate(zip(lengths, first_failures, strict=True)):
            for t in range(length):
                buffer[:], is_failed = (index, t, 128), t >= (first_failure or length)
                observation = {"wrist": buffer, "proprio": np.array([index, t]), "privileged": np.ones(3)}
                if t + 1 < length or index == 2:
                    writer.step(observation, [index, t + 0.5], is_failed)
                else:
                    assert writer.end(observation, is_failed) == index
        with pytest.raises(DataError, match="action must be finite"):
            writer.step(observation, [np.nan, 0])
        raise RuntimeError
    assert json.loads((run_directory / "episodes/summary.json").read_text())["first_failure"] == first_failures
    store = ImportedEpisodeStore.find_in(run_directory)
    for index, (length, first_failure) in enumerate(zip(lengths, first_failures, strict=True)):
        episode, steps = store.load(index), range(length)
        assert episode.observations.keys() == {"wrist", "proprio"}
        assert episode.observations["wrist"].shape == (length, 96, 128, 3)
        assert all((episode.observations["wrist"][t] == (index, t, 128)).all() for t in steps)
        assert episode.observations["proprio"].tolist() == [[index, t] for t in steps]
        assert episode.actions.tolist() == [[index, t + 0.5] for t in steps[:-1]]
        assert episode.failure.tolist() == [t >= (first_failure or length) for t in steps]


def test_the_writer_records_one_channel_cameras_beside_rgb(tmp_path):
    depth, thermal = make_frames("uint16"), np.tile(np.float32([300.25, 300.5]), (FRAME_COUNT, 40, 128))[..., None]
    non_camera_arrays = {"pose": np.ones((FRAME_COUNT, 4, 4)), "state": np.ones((FRAME_COUNT, 16, 16))}
    store = write_episode(tmp_path, front=RGB, depth=depth, thermal=thermal, **non_camera_arrays)
    assert [*store.spec.cameras] == ["front", "depth", "thermal"]
    assert_stored(tmp_path, "depth", depth)
    assert_stored(tmp_path, "thermal", np.full((FRAME_COUNT, 20, 128), 300.375))


def test_the_writer_keeps_the_cameras_of_existing_episodes(tmp_path):
    write_episode(tmp_path, front=RGB)
    store = write_episode(tmp_path, front=RGB, depth=make_frames("uint16"))
    assert len(store) == 2 and [*store.spec.cameras] == ["front"]


def test_the_writer_rejects_a_frame_without_a_finite_pixel(tmp_path):
    with pytest.raises(DataError, match="observation must be finite"):
        EpisodeWriter(tmp_path).step({"depth": np.full(SIZE, np.nan)}, [0])
