"""`latentcbf import` with depth and thermal cameras."""

import io
import json
import shutil
from pathlib import Path

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from PIL import Image

from latentcbf.data.imported_store import ImportedEpisodeStore
from world_model.spec import RobotSpec

REPOSITORY = Path(__file__).parents[3]
FRAME_COUNT, SIZE = 6, (20, 24)
RGB = np.full((FRAME_COUNT, *SIZE, 3), 90, np.uint8)
SPEC = RobotSpec({"depth": [*SIZE]}, 0, [-1], [1], [], one_channel_cameras=["depth"])


def make_frames(dtype):
    """Return frames (T, H, W) that would change under rounding, clipping to 255 or float16."""
    values = np.random.default_rng(0).uniform(0.1, 1, (FRAME_COUNT, *SIZE))
    return ({"uint8": 255 * values, "uint16": 65535 * values}.get(dtype, 300 + values)).astype(dtype)


def write_hdf5(path, **observations):
    with h5py.File(path, "w") as file:
        columns = {f"obs/{key}": array for key, array in observations.items()}
        file.create_group("data/demo_0").update(columns | {"actions": np.linspace(-1, 1, FRAME_COUNT)[:, None]})
    return path


def assert_stored(run_directory, camera, frames):
    stored = ImportedEpisodeStore.find_in(run_directory).load(0).observations[camera]
    np.testing.assert_array_equal(stored, np.float32(frames)[..., None], strict=True)


@pytest.fixture
def import_dataset(run_cli, tmp_path):
    def run_import(source, *overrides, **keywords):
        return run_cli("import", f"source={source}", f"run_dir={tmp_path / 'run'}", *overrides, **keywords)

    return run_import


@pytest.mark.parametrize(
    ("dtype", "shape"), [("uint8", SIZE), ("uint16", (*SIZE, 1)), ("float32", (1, *SIZE)), ("float64", SIZE)]
)
def test_import_keeps_native_units(import_dataset, tmp_path, dtype, shape):
    frames, matrix = make_frames(dtype), np.ones((FRAME_COUNT, 4, 4))
    non_camera_arrays = {"pose": matrix, "state": np.ones((FRAME_COUNT, 16, 16)), "front_segmentation": RGB[..., :1]}
    import_dataset(write_hdf5(tmp_path / "log.h5", depth=frames.reshape(-1, *shape), **non_camera_arrays))
    assert_stored(tmp_path / "run", "depth", frames)
    assert ImportedEpisodeStore.find_in(tmp_path / "run").spec.shapes == SPEC.shapes
    assert ImportedEpisodeStore.find_in(tmp_path / "run").header["format"] == 2
    assert len(Image.open(tmp_path / "run/episodes/contact_sheet.png").crop((0, 40, 128, 120)).getcolors()) > 50


def test_import_ignores_depth_beside_rgb_and_writes_format_1(import_dataset, tmp_path):
    import_dataset(write_hdf5(tmp_path / "log.h5", front=RGB, depth=make_frames("float32")))
    header = ImportedEpisodeStore.find_in(tmp_path / "run").header
    format_1_header = json.loads((REPOSITORY / "tests/fixtures/format-3/run/episodes/play/store.json").read_text())
    assert [*header["spaces"]["cameras"]] == ["front"]
    assert header["format"] == 1 and header["spaces"].keys() == format_1_header["spaces"].keys()


def test_named_cameras_are_imported_and_stay_selected(import_dataset, tmp_path):
    frames = make_frames("float32")
    frames[0, 0, 0], frames[3] = np.inf, np.nan
    source = write_hdf5(tmp_path / "log.h5", front=RGB, depth=frames, tof=frames[:, :8, :8])
    import_dataset(source, "robot.cameras=[obs/front,obs/depth,obs/tof]")
    assert_stored(tmp_path / "run", "depth", np.nan_to_num(frames, posinf=0))
    assert "1 were already imported" in import_dataset(source)


def test_a_small_matrix_is_not_a_camera(import_dataset, tmp_path):
    source = write_hdf5(tmp_path / "log.h5", pose=np.ones((FRAME_COUNT, 4, 20)))
    assert "robot.cameras must be set, because no column matches" in import_dataset(source, fails=True)


def test_a_zarr_camera_without_chunks_fails_only_if_it_is_used(import_dataset, tmp_path):
    group = zarr.open_group(tmp_path / "log.zarr", mode="w", zarr_format=2)
    for key, array in {"img": RGB, "depth": make_frames("uint16"), "action": np.ones((FRAME_COUNT, 1))}.items():
        group.create_array(f"data/{key}", data=array, chunks=(3, *array.shape[1:]))
    group["meta/episode_ends"] = np.array([FRAME_COUNT])
    import_dataset(tmp_path / "log.zarr", "robot.cameras=depth")
    assert_stored(tmp_path / "run", "depth", make_frames("uint16"))
    shutil.rmtree(tmp_path / "run")
    for chunk_name in "0.0.0", "1.0.0":
        (tmp_path / "log.zarr/data/depth" / chunk_name).unlink()
    assert "data/depth must have at least 1 of its 2 chunks, got 0" in import_dataset(
        tmp_path / "log.zarr", "robot.cameras=depth", fails=True
    )
    import_dataset(tmp_path / "log.zarr")


def write_lerobot(directory, feature, cells=None):
    """Write a v2 dataset with one episode, whose only camera is `depth`."""
    (directory / "meta").mkdir(parents=True)
    info = {"codebase_version": "v2.1", "total_episodes": 1, "chunks_size": 1000, "fps": 10}
    info |= {"data_path": "data.parquet", "video_path": "depth.mp4"}
    info["features"] = {"depth": feature, "action": {"dtype": "float32", "shape": [1]}}
    (directory / "meta/info.json").write_text(json.dumps(info))
    (directory / "meta/episodes.jsonl").write_text(json.dumps({"episode_index": 0, "length": FRAME_COUNT}))
    steps = np.arange(FRAME_COUNT)
    columns = {"episode_index": 0 * steps, "frame_index": steps, "timestamp": steps / 10, "action": steps - 2.0}
    pq.write_table(pa.table(columns | ({"depth": cells} if cells else {})), directory / "data.parquet")
    return directory


@pytest.mark.parametrize(
    ("dtype", "file_format"), [("uint8", "PNG"), ("uint16", "PNG"), ("float32", "TIFF"), ("uint16", None)]
)
def test_lerobot_images_and_arrays_keep_their_values(import_dataset, tmp_path, dtype, file_format):
    frames = make_frames(dtype)
    feature, cells = {"dtype": dtype, "shape": SIZE}, frames.tolist()
    if file_format:
        feature, cells = {"dtype": "image", "shape": [*SIZE, 1]}, []
        for frame in frames:
            Image.fromarray(frame).save(buffer := io.BytesIO(), file_format)
            cells.append({"bytes": buffer.getvalue(), "path": ""})
    import_dataset(write_lerobot(tmp_path / "log", feature, cells))
    assert_stored(tmp_path / "run", "depth", frames)


@pytest.mark.parametrize(("unit", "units_per_metre"), [("m", 1), ("mm", 1000)])
def test_lerobot_depth_videos_are_dequantized(import_dataset, tmp_path, unit, units_per_metre):
    metres = np.random.default_rng(0).uniform(0.3, 5, (FRAME_COUNT, 96, 128))
    metres[:, 0, 0] = 0
    codes = np.rint(4095 * np.log((metres + 3.5) / 3.51) / np.log(13.5 / 3.51)).clip(0).astype(np.uint16)
    info = {"video.depth_min": 0.01, "video.depth_max": 10, "video.shift": 3.5, "video.use_log": True}
    feature = {"dtype": "video", "shape": [96, 128, 1], "info": info | {"is_depth_map": True, "depth_unit": unit}}
    source = write_lerobot(tmp_path / "log", feature)
    with av.open(source / "depth.mp4", "w") as container:
        stream = container.add_stream("libx265", 10, {"x265-params": "lossless=1:log-level=none:pools=none"})
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt = 96, 128, "gray12le"
        for frame in (*(av.VideoFrame.from_ndarray(array, "gray12le") for array in codes), None):
            container.mux(stream.encode(frame))
    import_dataset(source)
    stored = ImportedEpisodeStore.find_in(tmp_path / "run").load(0).observations["depth"]
    np.testing.assert_allclose(stored[..., 0] / units_per_metre, metres, atol=0.002)
