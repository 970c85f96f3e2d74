# @package _global_
task:
  name: bag
  env: latentcbf/BagLift-v0
  arguments:
    image_size: ${task.image_size}
  demonstrator: latentcbf.envs.bag_drivers.demonstrate
  player: latentcbf.envs.bag_drivers.play

# Each initial state is demonstrated with both grasps. With one demonstration each, the policy memorises the grasp.
demos: {per_scene: 3}
