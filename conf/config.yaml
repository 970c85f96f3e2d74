# Later groups override earlier ones: the task adapts these defaults, and the size overrides both.
defaults:
  - _self_
  - world_model: rssm
  - filter: cbf
  - logger: local
  - task: bag
  - reproduce/shared
  - optional reproduce: ${task}
  - size: cpu

run_dir: runs/${task.name}
seed: 0
workers: 0  # processes that collect and evaluate; 0 is one for each core
parallel: local  # or ray
ray: {address: null}  # null starts a Ray instance on this machine
trainer:
  devices: 1  # on each node: the ranks that train the policy and the world model
  num_nodes: 1
  accelerator: auto  # cuda if there is a GPU, or cpu
  precision: auto  # of the image networks: mixed on a GPU that has bfloat16, or full
sweep: {seeds: [0, 1, 2]}

source: null  # a dataset, for import and audit
labels: null  # a CSV file with the columns episode and either failure_step or outcome
external_inputs:
  policy: null  # set by policy=SOURCE and filter=DIRECTORY: these are loaded instead of trained
  filter: null
  initial_filter: null  # set by adapt: a filter whose networks are trained further
  risk: null  # set by calibrate.risk= on the command line: a given filter reads its calibration curve at this risk
robot:  # null values are inferred
  cameras: null
  proprio: null
  action: null
  failure: null
  absolute: null
  binary: null
  low: null
  high: null
  names: null  # of the action dimensions
  rate: null  # control steps per second
  longest_side: 128
  delay: null  # steps between a command and its execution
  bgr: null  # the cameras of a dataset whose channels are reversed; true is all

task:
  name: ???
  env: null  # a Gymnasium id
  arguments: {}  # for gymnasium.make
  image_size: 64  # the shorter side that the networks downscale frames to
  demonstrator: null  # scripted policies, as dotted paths
  player: null
  ground_truth: null

demos: {episodes: 1200, per_scene: 1, limit: null, options: {}}
play: {episodes: 700, per_scene: 1, limit: null, options: {}}
rollouts: {episodes: 500, per_scene: 1, limit: null, options: {}}
filtered: {episodes: 250, per_scene: 1, limit: null, options: {}}  # the second round, under a pilot filter

policy:
  network:
    image_size: ${task.image_size}
    channels: 24
    keypoints: 16
    width: 256
    depth: 3
    horizon: 16
    execute: 8
    train_timesteps: 100
    sample_timesteps: 10
    noise_draws: 3
    deep: false
    velocities: 0
  fit: {steps: 4000, batch_size: 64, learning_rate: 2e-3}

margin:
  width: 96
  gradient_penalty: true  # false is the NoGP baseline
  loss: {zero_sum: 0.3, penalty: 10, slope: 0.5, sign: 5, offset: 0.02, hazard_offset: 0.4}
  fit: {steps: 2000, batch_size: 256, learning_rate: 5e-3}

outcomes:
  width: 96
  fit: {steps: 700, batch_size: 512, learning_rate: 5e-3}

critic:
  width: 128
  depth: 2
  action_input: null  # true is the published critic, Q(z, a), as a baseline
  reachability:
    discount: null  # null values are derived from the data's time scale
    horizon: null
    nominal_fraction: 0.33
    next_action: actor
    disturbance: 1.0
    failure_penalty: 0.4
    boundary_scale: 0.3
    logit_penalty: 1e-3
  fit: {steps: 1800, batch_size: 640, learning_rate: 4e-3}

nominal_value:
  width: 128
  discount: null
  horizon: ${policy.network.horizon}
  fit: {steps: 1500, batch_size: 512, learning_rate: 3e-3}

steering:  # the nominal Q, and the clone of the successful episodes
  width: 128
  fit: {steps: 1200, batch_size: 256, learning_rate: 5e-3}

progress:  # the time-to-goal network; trained only for the mode clf_cbf
  width: 64
  fit: {steps: 500, batch_size: 256, learning_rate: 3e-3}

familiarity:  # whether the critic treats out-of-distribution states as unsafe
  enabled: false
  risk: 0.02  # the fraction of held-out states that count as out of distribution

competence:  # the out-of-distribution model
  width: 64
  fit: {steps: 800, batch_size: 512, learning_rate: 1e-2}

calibrate: {risk: 0.05, lead: null, check: true, episodes: 150}

lookahead: {sample_count: 16, offset_count: null, horizon: 16, replan_interval: 8, foresight: 0.2, decay: 0.5}

evaluate:
  episodes: 300
  seed: 0
  filters: [none, stop, switch, cbf, lookahead]
  driver: null  # a scripted policy that replaces the policy, such as latentcbf.envs.bag_drivers.yank
  delay: ${filter.delay}  # of the simulated robot; null is the filter's stored delay

report: {videos: 1, video_megabytes: 10}

adapt:
  episodes: 50
  rehearsals: 0  # replaces calibrate.episodes; 0 keeps the initial filter's setting
  step_fraction: 0.4  # each network's updates, as a fraction of a full run's
improve:
  objective: lagrangian  # or lyapunov, or shaping
  residual: null  # whether to add to the run's policy; null does so only if policy= is on the command line
  rounds: null  # null is 4 for a residual, and 20 from scratch
  episodes: 15  # in each round
  width: 64
  fit: {steps: 250, batch_size: 96, learning_rate: 5e-3}  # in each round
  baselines: []  # of [ppo, sac]; they need the baselines extra
  baseline_steps: null
label:
  port: 0  # of the labelling page; 0 selects a free one
  browser: true
  success: null  # the key of a dataset's success flag; null detects it, and false ignores it
  recovery: null  # whether frames that a source labels safe after a failure train as safe; null infers it
export: {robots: 1, path: null}
serve:
  upstream: null  # the policy server, as ws://HOST:PORT
  host: 127.0.0.1
  port: 8001
  observation_keys: null  # such as {wrist: observation/wrist_image, proprio: [observation/joints, observation/gripper]}
  executed_steps: null  # of each chunk; null is all
  episode_key: null  # a change of this entry of the observation starts an episode
  episode_timeout: null  # so does a pause of this many seconds
  upstream_timeout: 60
  max_message_megabytes: 32
  log: null
bench: {episodes: 20, candidates: 7600, memory_steps: 100000}
