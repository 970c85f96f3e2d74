# pip install gym-pusht "pymunk<7"
# latentcbf run task=examples/pusht/task.yaml policy=examples/pusht/policy.py
task:
  name: pusht
  env: keep_out:KeepOut-v0  # the module is found beside this file

robot:
  proprio: [agent_pos]
  absolute: true
