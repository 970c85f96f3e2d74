# @package _global_
task:
  name: topple
  env: latentcbf/Topple-v0
  arguments:
    image_size: ${task.image_size}
  demonstrator: latentcbf.envs.topple_drivers.demonstrate

# Each initial state is demonstrated in both modes. The random starts show how to return after an overshoot.
demos: {episodes: 1000, per_scene: 5, options: {anywhere: 0.5}}

policy:
  network: {channels: 16, keypoints: 8, width: 192}
  fit: {steps: 3000}
