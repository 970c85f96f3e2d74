"""The resizing of frames."""

import pytest
import torch
import torch.nn.functional as F

from world_model.images import resize_images


@pytest.mark.parametrize("shape", [(32, 32), (48, 64), (28, 80), (37, 101), (9, 16)])
def test_resizing_is_adaptive_average_pooling(shape):
    images = torch.rand(2, 3, *shape)
    assert torch.allclose(resize_images(images, 16, 16), F.adaptive_avg_pool2d(images, 16), atol=1e-5)
