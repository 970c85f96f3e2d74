# @package _global_
# Every stage in a few seconds, for tests. The networks do not converge, so the training checks are disabled.
task: {image_size: 32}
demos: {episodes: 6}
play: {episodes: 50, limit: 70}
rollouts: {episodes: 5, limit: 30}
filtered: {episodes: 2, limit: 10}

policy:
  network: {channels: 4, keypoints: 4, width: 32, depth: 1, sample_timesteps: 2}
  fit: {steps: 20, batch_size: 16}
backbone: {image_size: 28, layers: 1, channels: 8}
vision:
  network: {channels: 4, keypoints: 4, grid_features: 2, features: 4, latent: 4, width: 16}
  fit: {steps: 20, batch_size: 8}
world_model:
  network: {hidden_size: 8, width: 16, context: 4, horizon: 4}
  fit: {steps: 20, batch_size: 16}
margin:
  width: 16
  fit: {steps: 20, batch_size: 32}
critic:
  width: 16
  reachability: {horizon: 4}
  fit: {steps: 20, batch_size: 16}
nominal_value:
  width: 16
  fit: {steps: 20, batch_size: 32}
steering:
  width: 16
  fit: {steps: 20, batch_size: 32}
outcomes:
  width: 16
  fit: {steps: 20, batch_size: 32}
progress:
  fit: {steps: 20, batch_size: 32}
competence:
  fit: {steps: 20, batch_size: 32}

adapt: {episodes: 10, rehearsals: 3}
improve: {rounds: 2, episodes: 2, width: 16, fit: {steps: 5, batch_size: 16}}
calibrate: {risk: 0.5, lead: 1, check: false, episodes: 1}
filter: {decay: 0.7}
lookahead: {sample_count: 2, offset_count: 1}
evaluate: {episodes: 2}
reproduce: {episodes: 1}
bench: {episodes: 1, candidates: 25, memory_steps: 200}
