# @package _global_
backbone:  # frozen, and applied before the encoder
  name: null  # on the Hugging Face hub, or a directory
  image_size: 70
  layers: 4  # the number of leading layers that are kept
  channels: 64  # principal components that are kept

vision:
  network:
    image_size: ${task.image_size}
    channels: 8
    keypoints: 24
    grid_features: 48
    features: 48
    latent: 32
    width: 128
  fit: {steps: 2000, batch_size: 24, learning_rate: 3e-3}  # a sample is a window of five frames

world_model:
  network: {kind: rssm, hidden_size: 16, history: 2, width: 128, context: 3, horizon: null, failure_weight: 0}
  fit: {steps: 1500, batch_size: 128, learning_rate: 4e-3}
