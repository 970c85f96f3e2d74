"""A MuJoCo camera that casts one ray per pixel, so it requires no display or OpenGL library."""

from typing import NamedTuple

import mujoco
import numpy as np

VISIBLE_GROUPS = np.array([1, 1, 1, 0, 0, 0], np.uint8)
BACKGROUND_COLOR = (0.13, 0.15, 0.2)
HEADLIGHT_INTENSITY = 0.3
MAX_RAY_LENGTH = 10.0  # m
BOX_PADDING = 1e-5  # m; covers the rounding error of float32


class Light(NamedTuple):
    """A directional light with ambient and diffuse intensities, and an RGB gain `tint` (3,)."""

    direction: np.ndarray = np.array([0.19, -0.28, 0.94])  # world-frame unit vector towards the light
    ambient: float = 0.45
    diffuse: float = 0.4
    tint: np.ndarray = np.ones(3)


class RayHits(NamedTuple):
    """The first surface that each of a camera's N rays hits. Rays that are not cast share the first two rows."""

    geom_ids: np.ndarray  # (S,), -1 for no hit
    normals: np.ndarray  # (S, 3), in the world frame
    pixel_rows: np.ndarray  # (N,) the row of each pixel, in row-major order


class RayCamera:
    """Render camera `name` of `model` at `size`×`size` pixels with Lambert shading, without textures or shadows.

    MuJoCo casts only the rays that may hit an object. The others hit nothing, or the geom `table`, which must be the
    plane z = 0, centred on the origin.
    """

    def __init__(self, model: mujoco.MjModel, name: str, size: int) -> None:
        self.model, self.id, self.size, self.table_id = model, model.camera(name).id, size, model.geom("table").id
        slopes = np.tan(np.radians(model.cam_fovy[self.id]) / 2) * ((2 * np.arange(size) + 1) / size - 1)
        rays = np.dstack([*np.meshgrid(slopes, -slopes), np.full((size, size), -1.0)]).reshape(-1, 3)
        self.rays = rays / np.linalg.norm(rays, axis=1, keepdims=True)  # (N, 3), in the camera frame
        self.transposed_rays = self.rays.T.astype(np.float32, order="C")
        # The rays of each row, and those of each column, lie in a plane through the camera. The last axis is forward.
        zeros, ones = np.zeros(size), np.ones(size)
        self.culling_axes = np.hstack([[zeros, ones, -slopes], [ones, zeros, slopes], [[0], [0], [-1]]])
        self.object_ids = np.setdiff1d(np.flatnonzero(VISIBLE_GROUPS[model.geom_group]), self.table_id)
        self.half_sizes = np.abs(model.geom_aabb[self.object_ids]).reshape(-1, 2, 3).sum(axis=1).T + BOX_PADDING

    def __call__(self, data: mujoco.MjData, light: Light) -> np.ndarray:
        """Return the uint8 RGB image (size, size, 3) of the state `data` under `light`."""
        return self.shade_hits(data, self.cast_rays(data), light)

    def cast_rays(self, data: mujoco.MjData) -> RayHits:
        """Return the surfaces that the pixels show in the state `data`."""
        origin, rotation = data.cam_xpos[self.id], data.cam_xmat[self.id].reshape(3, 3)
        pixels = self._find_object_pixels(data, origin, rotation)
        count, rays = len(pixels), (self.rays.take(pixels, axis=0) @ rotation.T).ravel()
        geom_ids, normals = np.empty(count + 2, np.int32), np.zeros((count + 2, 3))
        geom_ids[0], geom_ids[1], normals[1, 2] = -1, self.table_id, 1
        outputs = geom_ids[2:], np.empty(count), normals[2:].ravel()
        mujoco.mj_multiRay(self.model, data, origin, rays, VISIBLE_GROUPS, True, -1, *outputs, count, MAX_RAY_LENGTH)
        pixel_rows = self._compute_table_mask(origin, rotation).astype(np.intp)
        pixel_rows[pixels] = np.arange(2, count + 2)
        return RayHits(geom_ids, normals, pixel_rows)

    def shade_hits(self, data: mujoco.MjData, hits: RayHits, light: Light) -> np.ndarray:
        """Return the uint8 RGB image (size, size, 3) of `hits`, which were cast in the state `data`, under `light`."""
        colors = np.concatenate([self.model.geom_rgba[:, :3], [BACKGROUND_COLOR]])  # the last is for geom ID -1
        palette = 255 * np.minimum(light.tint * colors, 1).astype(np.float32)
        diffuse, headlight = np.maximum(np.array([light.direction, data.cam_xmat[self.id, 2::3]]) @ hits.normals.T, 0)
        intensity = np.minimum(light.ambient + light.diffuse * diffuse + HEADLIGHT_INTENSITY * headlight, 1)
        shaded = (palette.T.take(hits.geom_ids, axis=1) * intensity.astype(np.float32)).astype(np.uint8)  # (3, S)
        return shaded.T.take(hits.pixel_rows, axis=0).reshape(self.size, self.size, 3)

    def _find_object_pixels(self, data: mujoco.MjData, origin: np.ndarray, rotation: np.ndarray) -> np.ndarray:
        """Return the indices of the pixels whose row and column both intersect the bounding box of one object."""
        boxes = np.empty((4, len(self.object_ids), 3), np.float32)  # each centre, and its three half edges
        boxes[0] = data.geom_xpos.take(self.object_ids, axis=0) - origin
        box_axes = data.geom_xmat.take(self.object_ids, axis=0).reshape(-1, 3, 3).transpose(2, 0, 1)
        boxes[1:] = box_axes * self.half_sizes[..., None]
        projections = boxes @ (rotation @ self.culling_axes).astype(np.float32)
        distances = np.abs(projections)
        radii = distances[1] + distances[2] + distances[3]
        is_in_front = projections[0, :, -1] > -radii[:, -1]
        intersects = (distances[0] <= radii)[is_in_front].astype(np.float32)
        return (intersects[:, : self.size].T @ intersects[:, self.size : -1] > 0).ravel().nonzero()[0]

    def _compute_table_mask(self, origin: np.ndarray, rotation: np.ndarray) -> np.ndarray:
        """Return whether each ray (N,) lies in the pyramid from the camera to the table's edges."""
        (x, y, z), (half_x, half_y, _) = origin.tolist(), self.model.geom_size[self.table_id].tolist()
        if z <= 0:
            return np.zeros(len(self.rays), bool)
        face_normals = np.array([[-z, 0, x - half_x], [z, 0, -x - half_x], [0, -z, y - half_y], [0, z, -y - half_y]])
        return ((face_normals @ rotation).astype(np.float32) @ self.transposed_rays).min(axis=0) >= 0
