"""Unwritten chunks and image codecs in zarr arrays."""

import json

import numpy as np
import pytest
import zarr

from latentcbf.data.readers import open_dataset
from latentcbf.errors import DataError

FRAMES = np.random.default_rng(0).integers(1, 255, (4, 16, 16, 3), dtype=np.uint8)


def write_array(path, key, array, **options):
    group = zarr.open_group(path, mode="w", zarr_format=2)
    group.create_array(f"data/{key}", data=array, chunks=(1, *array.shape[1:]), **options)
    group["meta/episode_ends"] = np.array([len(array)])


def read_array(path, key):
    with open_dataset(path) as dataset:
        return dataset.read_columns(0)[key][:]


@pytest.mark.parametrize(("key", "array"), [("img", FRAMES.copy()), ("action", np.ones((4, 2)))])
def test_an_unwritten_chunk_is_read_as_the_fill_value(tmp_path, caplog, key, array):
    caplog.set_level("WARNING", "latentcbf")
    array[2] = 0
    write_array(tmp_path, key, array)
    np.testing.assert_array_equal(read_array(tmp_path, key), array)
    assert "stores 3 of 4 chunks" in caplog.text


@pytest.mark.parametrize(("name", "options"), [("Jpegxl", {"lossless": True}), ("Jpeg2k", {"reversible": True})])
def test_jpeg_arrays_are_decoded(tmp_path, name, options):
    codecs = pytest.importorskip("imagecodecs.numcodecs")
    codecs.register_codecs(verbose=False)
    write_array(tmp_path, "img", FRAMES, compressors=getattr(codecs, name)(**options))
    np.testing.assert_array_equal(read_array(tmp_path, "img"), FRAMES)


def test_a_missing_codec_names_the_extra(tmp_path, monkeypatch):
    write_array(tmp_path, "img", FRAMES)
    path = tmp_path / "data" / "img" / ".zarray"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"compressor": {"id": "imagecodecs_unregistered"}}))
    monkeypatch.setattr("latentcbf.data.readers.zarr.find_spec", lambda name: None)
    with pytest.raises(DataError, match=r"\[codecs\]"):
        read_array(tmp_path, "img")


def test_episode_metadata_is_a_column(tmp_path):
    write_array(tmp_path, "img", FRAMES)
    zarr.open_group(tmp_path)["meta/success"] = np.array([True])
    assert read_array(tmp_path, "episode_metadata/success").tolist() == [True] * 4
