# @package _global_
task:
  name: dubins
  env: latentcbf/Dubins-v0
  arguments:
    image_size: ${task.image_size}
  demonstrator: latentcbf.envs.dubins_drivers.demonstrate
  player: latentcbf.envs.dubins_drivers.play
  ground_truth: latentcbf.envs.dubins_grid.GridValue

demos: {episodes: 600, options: {anywhere: 0.6}}
play: {options: {anywhere: 1.0}}
rollouts: {options: {anywhere: 0.5}}

policy:
  network: {channels: 16, keypoints: 8, width: 128, noise_draws: 2}
  fit: {steps: 2500}

bench: {candidates: 25}
