"""One camera's network: non-negative activation maps, pooled to centroids and to a coarse grid.

A centroid locates a small object to a fraction of a pixel, and is nearly linear in its position. The grid describes
what has no single position, such as a road that is seen from a moving camera.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CELLS_PER_PATCH = 3  # along the side of a backbone's patch
GRID_CHANNELS = 8
MASS_FLOOR = 0.1  # moves the centroid of an inactive map to the image centre


def build_pixel_trunk(input_channels: int, channels: int, map_count: int) -> nn.Sequential:
    """Return two overlapping convolutions of stride 2. Overlap keeps a centroid smooth under sub-pixel motion."""
    first, second = nn.Conv2d(input_channels, channels, 4, 2, 1), nn.Conv2d(channels, map_count, 4, 2, 1)
    return nn.Sequential(first, nn.ReLU(inplace=True), second, nn.ReLU(inplace=True))


def build_patch_trunk(input_channels: int, channels: int, map_count: int) -> nn.Sequential:
    """Return a trunk that unfolds each backbone patch into cells, because a patch encodes positions within itself."""
    unfold = nn.Conv2d(input_channels, channels * CELLS_PER_PATCH**2, 1), nn.PixelShuffle(CELLS_PER_PATCH)
    return nn.Sequential(*unfold, nn.ReLU(), nn.Conv2d(channels, map_count, 3, 1, 1), nn.ReLU())


class KeypointNetwork(nn.Module):
    """Maps inputs (B, *`input_shape`) to (B, `size`): each map's centroid and log mass, then the grid features."""

    coordinates: Tensor  # (3, cells): row, column, and 1

    def __init__(self, trunk: nn.Sequential, input_shape: tuple[int, ...], grid_feature_size: int) -> None:
        super().__init__()
        self.trunk = trunk
        for layer in trunk:
            if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                nn.init.kaiming_normal_(layer.weight)
                nn.init.zeros_(layer.bias)  # so that a static background, which is zero, has no mass
        _, map_count, rows, columns = trunk(torch.zeros(1, *input_shape)).shape
        self.grid = nn.Sequential(
            nn.Conv2d(map_count, GRID_CHANNELS, 4, 2, 2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(GRID_CHANNELS * (rows // 2 + 1) * (columns // 2 + 1), grid_feature_size),
        )
        self.size = 3 * map_count + grid_feature_size
        positions = torch.cartesian_prod(torch.linspace(-1, 1, rows), torch.linspace(-1, 1, columns))
        self.register_buffer("coordinates", F.pad(positions, (0, 1), value=1).T.contiguous(), persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the keypoints (B, `size`) of `inputs` (B, C, h, w)."""
        return self.pool_maps(self.trunk(inputs))

    def pool_maps(self, maps: Tensor) -> Tensor:
        """Pool K `maps` (B, K, h, w) to (B, `size`): 2K centroid coordinates in [-1, 1], K log masses, and the grid."""
        activations = maps.permute(0, 2, 3, 1).flatten(1, 2)  # (B, cells, K)
        moments, mass = (self.coordinates @ (activations * activations)).split([2, 1], dim=1)
        mass = mass + MASS_FLOOR
        return torch.cat([(moments / mass).flatten(1), 0.1 * mass.log().flatten(1), self.grid(maps)], dim=1)
