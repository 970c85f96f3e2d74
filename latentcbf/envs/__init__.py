"""Register the benchmark environments. `gym.make` imports each environment's module on first use."""

import gymnasium as gym

gym.register("latentcbf/Dubins-v0", entry_point="latentcbf.envs.dubins:Dubins", max_episode_steps=200)
gym.register("latentcbf/BagLift-v0", entry_point="latentcbf.envs.bag:BagLift", max_episode_steps=120)
gym.register("latentcbf/ClutteredBagLift-v0", "latentcbf.envs.clutter:ClutteredBagLift", max_episode_steps=120)
gym.register("latentcbf/Topple-v0", entry_point="latentcbf.envs.topple:Topple", max_episode_steps=80)
gym.register("latentcbf/Heat-v0", entry_point="latentcbf.envs.heat:Heat", max_episode_steps=80)
