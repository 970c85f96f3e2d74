episodes: 100
only: null
title: GP margin, mixed replay, a′ from the actor
variants:  # An ablation may fail the training checks, so they are disabled.
  nogp:
    title: NoGP margin
    overrides: [margin.gradient_penalty=false, calibrate.check=false, "evaluate.filters=[none,switch,cbf]"]
  nomix:
    title: NoMix replay
    overrides: [critic.reachability.nominal_fraction=0, calibrate.check=false, "evaluate.filters=[none,cbf]"]
  same_policy:
    title: a′ from the policy that made the rollout
    overrides: [critic.reachability.next_action=policy, calibrate.check=false, "evaluate.filters=[none,cbf]"]
  published:
    title: The published critic Q(z, a) and sampled candidates, with a GP margin and mixed replay
    overrides:  # Calibration selects only ε.
      - critic.action_input=true
      - critic.reachability.nominal_fraction=0.5
      - filter.mode=sampled
      - filter.decay=0.9
      - filter.jolt=0
      - filter.steering=false
      - calibrate.lead=1
      - calibrate.check=false
      - "evaluate.filters=[none,switch,sampled]"
  published_nogp:
    title: The published critic, with a NoGP margin
    extends: published
    overrides: [margin.gradient_penalty=false]
  published_nomix:
    title: The published critic, with NoMix replay
    extends: published
    overrides: [critic.reachability.nominal_fraction=0]
traces: {}
trace_axes: {}
published: {}
effects: []
