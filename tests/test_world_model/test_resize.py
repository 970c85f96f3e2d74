"""Resizing of frames with any number of channels."""

import pytest
import torch

from world_model.images import resize_images, resize_to_storage_size

SIZE = (20, 24)


@pytest.mark.parametrize("channel_count", [1, 2, 3])
@pytest.mark.parametrize("size", [(10, 12), (7, 9)])
def test_resize_averages_any_number_of_channels(channel_count, size):
    images = torch.rand(2, channel_count, *SIZE)
    torch.testing.assert_close(resize_images(images, *size), torch.nn.functional.adaptive_avg_pool2d(images, size))


def test_only_uint8_frames_are_rounded():
    frames = torch.tensor([0, 1, 1, 1]).reshape(1, 2, 2, 1)
    assert (
        resize_to_storage_size(frames.float(), 1).item() == 0.75
        and resize_to_storage_size(frames.byte(), 1).item() == 1
    )
