# @package _global_
# The paper's image size, latent, critic, batches, updates and sampling steps, on our architectures. For a GPU.
task: {image_size: 128}

policy:
  network: {channels: 64, keypoints: 32, width: 1024, sample_timesteps: 16}
  fit: {steps: 40000, learning_rate: 3e-4}
backbone: {image_size: 224, layers: 12}
vision:
  network: {channels: 64, keypoints: 32, features: 64, latent: 32, width: 512}
  fit: {steps: 40000, learning_rate: 1e-3}
world_model:
  network: {hidden_size: 512, width: 512, context: 16}
  fit: {steps: 40000, batch_size: 32, learning_rate: 5e-4}
margin: {width: 512}
critic:
  width: 512
  depth: 3
  fit: {steps: 40000, batch_size: 512, learning_rate: 3e-4}
nominal_value: {width: 512}
