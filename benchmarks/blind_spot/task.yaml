defaults: [dubins, _self_]

task:
  name: blind_spot
  env: blind_spot:BlindSpot-v0
  ground_truth: null
evaluate: {episodes: 20}
