"""Fixtures for the tests of the dataset readers."""

import io

import numpy as np
import pytest
from PIL import Image

from latentcbf.data.importer import Importer
from latentcbf.data.readers import open_dataset
from latentcbf.data.spec_inference import RobotConfig


@pytest.fixture
def read_episodes():
    """Return a function that gives the importer and the episodes of a source, with `robot.*` settings."""

    def read_source(source, existing_spec=None, **settings):
        with open_dataset(source, config := RobotConfig(**settings)) as dataset:
            importer = Importer(dataset, config, existing_spec)
            return importer, [*importer]

    return read_source


@pytest.fixture
def frames():
    """Eight uniform frames whose red channel is 20 + 30 t, and whose blue channel is 200."""
    colours = np.uint8([[20 + 30 * step, 100, 200] for step in range(8)])
    return np.tile(colours[:, None, None], (1, 16, 32, 1))


@pytest.fixture
def identify_frames():
    """Return a function that gives the index in `frames` of each decoded frame, whose channels must be RGB."""

    def get_indices(decoded_frames):
        colours = decoded_frames.mean(axis=(1, 2))
        np.testing.assert_allclose(colours[:, 2], 200, atol=10)
        return np.rint((colours[:, 0] - 20) / 30).astype(int).tolist()

    return get_indices


@pytest.fixture
def encode_image():
    def encode_frame(frame, file_format="JPEG"):
        Image.fromarray(frame).save(buffer := io.BytesIO(), file_format)
        return buffer.getvalue()

    return encode_frame
