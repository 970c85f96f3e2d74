"""The episode file format."""

import numpy as np
import pytest
import torch

from latentcbf.data.episode import EXACT_FACTORS, Episode, downscale_frames
from world_model.errors import ArtifactError
from world_model.images import resize_to_storage_size


def test_truncated_file_raises_an_error_with_its_path(tmp_path):
    path = tmp_path / "0.npz"
    Episode({"proprio": np.zeros((7, 2))}, np.zeros((6, 1)), np.zeros(7, bool)).save(path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ArtifactError, match=r"0\.npz is damaged"):
        Episode.load(path)


@pytest.mark.parametrize("factor", sorted(EXACT_FACTORS))
def test_integer_downscaling_equals_the_filters_resizing(factor):
    frames = np.random.default_rng(0).integers(0, 256, (2, 12 * factor, 16 * factor, 3), dtype=np.uint8)
    expected = resize_to_storage_size(torch.from_numpy(frames), 16).permute(0, 2, 3, 1)
    np.testing.assert_array_equal(downscale_frames(frames, 16), expected)
