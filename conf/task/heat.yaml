# @package _global_
task:
  name: heat
  env: latentcbf/Heat-v0
  arguments:
    image_size: ${task.image_size}
  demonstrator: latentcbf.envs.heat_drivers.demonstrate

# Beside an RGB camera, a one-channel camera is used only if it is named.
robot: {cameras: [scene, thermal]}

# Each initial state is demonstrated in both modes. The random starts show how to continue with a lifted pot.
demos: {episodes: 750, per_scene: 5, options: {anywhere: 0.5}}

policy:
  network: {channels: 16, keypoints: 8, width: 192}
  fit: {steps: 2000}
