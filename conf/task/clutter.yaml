# @package _global_
# The bag lift among distractors, with changing colours, light and camera poses.
defaults: [bag, _self_]

task:
  name: clutter
  env: latentcbf/ClutteredBagLift-v0

# The demonstrations must cover many backgrounds, and retries after a failed grasp.
demos: {episodes: 2400, per_scene: 1, options: {anywhere: 0.6}}
policy:
  network: {deep: true, velocities: 3}
  fit: {steps: 6000, learning_rate: 3e-3}
