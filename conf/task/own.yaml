# @package _global_
# Your own robot: imported episodes, or a simulator named by task.env.
task:
  name: own
