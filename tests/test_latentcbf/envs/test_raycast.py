import gymnasium as gym
import mujoco
import numpy as np
import pytest

import latentcbf  # noqa: F401
from latentcbf.envs.raycast import MAX_RAY_LENGTH, VISIBLE_GROUPS, RayCamera


def cast_every_ray(camera, data):
    count = len(camera.rays)
    geom_ids, normals = np.empty(count, np.int32), np.empty((count, 3))
    origin, rays = data.cam_xpos[camera.id], (camera.rays @ data.cam_xmat[camera.id].reshape(3, 3).T).ravel()
    outputs = geom_ids, np.empty(count), normals.ravel()
    mujoco.mj_multiRay(camera.model, data, origin, rays, VISIBLE_GROUPS, True, -1, *outputs, count, MAX_RAY_LENGTH)
    return geom_ids, normals


@pytest.mark.parametrize("name", ["ClutteredBagLift", "Topple", "Heat"])
def test_culling_gives_the_same_hits_as_casting_every_ray(name):
    env, rng = gym.make(f"latentcbf/{name}-v0").unwrapped, np.random.default_rng(0)
    cameras = [RayCamera(env.model, env.model.camera(index).name, 48) for index in range(env.model.ncam)]
    env.reset(seed=0)
    for _ in range(25):  # random joint angles also turn the wrist camera to the sky, and move it below the table
        for camera in cameras:
            hits, (geom_ids, normals) = camera.cast_rays(env.data), cast_every_ray(camera, env.data)
            np.testing.assert_array_equal(hits.geom_ids[hits.pixel_rows], geom_ids)
            np.testing.assert_allclose(hits.normals[hits.pixel_rows], normals, atol=1e-9)
        env.data.qpos[:7] = rng.uniform(*env.arm.joint_limits)
        env.update_kinematics()
