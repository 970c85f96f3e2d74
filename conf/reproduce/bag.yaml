variants:
  committed:
    title: A policy that commits to its grasp (one demonstration a scene)
    overrides:
      - task.demonstrator=latentcbf.envs.bag_drivers.demonstrate_committed
      - demos.per_scene=1
      - "evaluate.filters=[none,cbf,lookahead]"
    keep: [play, vision, pilot, filtered, world_model, margin, outcomes, critic, context]
  yank:
    title: "Unseen policy: an operator who yanks the bag up"
    overrides: [evaluate.driver=latentcbf.envs.bag_drivers.yank, "evaluate.filters=[none,cbf]"]
  twist:
    title: "Unseen policy: an operator who twists it up"
    overrides: [evaluate.driver=latentcbf.envs.bag_drivers.twist, "evaluate.filters=[none,cbf]"]
  jitter:
    title: "Unseen policy: noisy lifting"
    overrides: [evaluate.driver=latentcbf.envs.bag_drivers.jitter, "evaluate.filters=[none,cbf]"]
  diagonal:
    title: The scripted diagonal lift
    overrides: [evaluate.driver=latentcbf.envs.bag_drivers.diagonal, evaluate.episodes=20, "evaluate.filters=[none,switch,cbf]"]
  diagonal_nomix:
    title: The scripted diagonal lift, NoMix
    extends: nomix
    overrides: [evaluate.driver=latentcbf.envs.bag_drivers.diagonal, evaluate.episodes=20]
  diagonal_published:
    title: The scripted diagonal lift, with the published critic
    extends: published
    overrides: [evaluate.driver=latentcbf.envs.bag_drivers.diagonal, evaluate.episodes=20]
  diagonal_published_nomix:
    title: The scripted diagonal lift, with the published critic and NoMix
    extends: published_nomix
    overrides: [evaluate.driver=latentcbf.envs.bag_drivers.diagonal, evaluate.episodes=20]

traces: {unfiltered: diagonal.none, switch: diagonal.switch, NoMix: diagonal_nomix.cbf, Mix: diagonal.cbf}
trace_axes: {hand x (m): 0, hand z (m): 2}

published:
  default: "on a real arm, fail / stall / success: unfiltered 62 / 0 / 38; switch 0 / 62 / 38; CBF 0 / 20 / 80."
  nogp: "CBF 0 / 62 / 38."
  diagonal: "the mixed critic removes the lift and keeps the slide."
  diagonal_nomix: "erratic."

effects:
  - {claim: The CBF prevents spills, lower: default.filters.cbf.fail, higher: default.filters.none.fail, by: 0.3}
  - {claim: The step-wise CBF succeeds more often than the switch, lower: default.filters.switch.success, higher: default.filters.cbf.success, by: 0.1}
  - {claim: The CBF succeeds more often with GP than with NoGP, lower: nogp.filters.cbf.success, higher: matched.filters.cbf.success, by: 0.1}
  - {claim: Mixed replay is smoother than NoMix on the diagonal lift, lower: diagonal.filters.cbf.action_change, higher: diagonal_nomix.filters.cbf.action_change, by: 0.05}
  - {claim: 'With the published critic, mixed replay is smoother than NoMix on the diagonal lift', lower: diagonal_published.filters.sampled.action_change, higher: diagonal_published_nomix.filters.sampled.action_change, by: 0.05}
