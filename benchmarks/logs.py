"""Synthetic logs of any shape, in each format that `latentcbf import` reads: a square that the actions move."""

import json
from dataclasses import dataclass

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr
from PIL import Image


@dataclass(frozen=True)
class DatasetShape:
    """The dimensions of a synthetic dataset."""

    camera_count: int
    image_size: int
    action_size: int
    step_count: int
    episode_count: int

    def generate_episode(self, index):
        """Return `(cameras, proprio, actions, failure)`. An episode with an even `index` fails near its end."""
        rng = np.random.default_rng(index)
        background = np.random.default_rng(0).integers(256, size=(12, 12, 3), dtype="u1")
        actions = rng.uniform(-1, 1, (self.step_count, self.action_size)).astype("f4")
        proprio = np.sin(0.1 * (actions.cumsum(axis=0) - actions))
        frames = np.tile(
            Image.fromarray(background).resize((self.image_size, self.image_size)), (self.step_count, 1, 1, 1)
        )
        positions = (0.4 * self.image_size * (1 + proprio[:, :2])).astype(int)
        for frame, (row, column) in zip(frames, positions, strict=True):
            frame[row : row + self.image_size // 6, column : column + self.image_size // 6] = 255
        failure = (np.arange(self.step_count) > 0.8 * self.step_count) & (index % 2 == 0)
        return {f"camera{n}": frames for n in range(self.camera_count)}, proprio, actions, failure

    def generate_episodes(self):
        """Return an iterator over all episodes."""
        return map(self.generate_episode, range(self.episode_count))


def write_robomimic(path, shape):
    """Write a robomimic HDF5 file."""
    with h5py.File(path, "w") as file:
        for index, (cameras, proprio, actions, failure) in enumerate(shape.generate_episodes()):
            observations = {f"obs/{key}": value for key, value in (cameras | {"proprio": proprio}).items()}
            file.create_group(f"data/demo_{index}").update(observations | {"actions": actions, "failure": failure})


def write_latentcbf(path, shape):
    """Write a LatentCBF HDF5 file."""
    with h5py.File(path, "w") as file:
        for index, (cameras, proprio, actions, failure) in enumerate(shape.generate_episodes()):
            columns = cameras | {"proprio": proprio, "actions": actions[:-1], "failures": failure[1:]}
            file.create_group(f"trajectories/trajectory_{index}").update(columns)


def write_zarr(path, shape):
    """Write a Diffusion Policy zarr group."""
    root = zarr.open_group(path, mode="w", zarr_format=2)
    root["meta/episode_ends"] = shape.step_count * np.arange(1, shape.episode_count + 1)
    for cameras, proprio, actions, failure in shape.generate_episodes():
        for key, rows in (cameras | {"agent_pos": proprio, "action": actions, "failure": failure}).items():
            if f"data/{key}" in root:
                root[f"data/{key}"].append(rows)
            else:
                root.create_array(f"data/{key}", data=rows, chunks=(161, *rows.shape[1:]))


def write_lerobot(path, shape, fps=30):
    """Write a LeRobot v2.1 dataset with H.264 videos."""
    (path / "meta").mkdir(parents=True)
    for index, (cameras, proprio, actions, failure) in enumerate(shape.generate_episodes()):
        frame_indices = np.arange(shape.step_count)
        columns = {"observation.state": [*proprio], "action": [*actions], "failure": failure}
        index_columns = {
            "episode_index": 0 * frame_indices + index,
            "frame_index": frame_indices,
            "timestamp": frame_indices / fps,
        }
        pq.write_table(pa.table(columns | index_columns), path / f"{index}.parquet")
        for key, frames in cameras.items():
            with av.open(path / f"{key}-{index}.mp4", "w") as video:
                stream = video.add_stream("libx264", fps, {"preset": "ultrafast", "g": "2"})
                stream.width = stream.height = shape.image_size
                for frame in [*map(av.VideoFrame.from_ndarray, frames), None]:
                    video.mux(stream.encode(frame))
    features = {key: {"dtype": "float32"} for key in columns}
    features |= {key: {"dtype": "video", "shape": frames.shape[1:]} for key, frames in cameras.items()}
    info = {"codebase_version": "v2.1", "total_episodes": shape.episode_count, "chunks_size": 1000, "fps": fps}
    paths = {"data_path": "{episode_index}.parquet", "video_path": "{video_key}-{episode_index}.mp4"}
    (path / "meta" / "info.json").write_text(json.dumps(info | paths | {"features": features}))
    lines = (json.dumps({"episode_index": index, "length": shape.step_count}) for index in range(shape.episode_count))
    (path / "meta" / "episodes.jsonl").write_text("\n".join(lines))


WRITERS = {"lerobot": write_lerobot, "zarr": write_zarr, "latentcbf": write_latentcbf, "robomimic": write_robomimic}
