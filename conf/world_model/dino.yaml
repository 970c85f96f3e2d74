# @package _global_
# Keypoints on frozen DINOv2 patches, and a transformer over the last three steps. Sized for two cores.
defaults: [rssm, _self_]

backbone: {name: facebook/dinov2-small}

vision:
  network:
    image_size: ${backbone.image_size}
    channels: 32

world_model:
  network: {kind: transformer, width: 96, context: 4}
