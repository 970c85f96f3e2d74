mode: cbf
decay: null  # α; calibration selects it
jolt: null  # the action-rate penalty κ; calibration selects it
weights: null  # the cost of changing each action dimension
locked: []  # dimensions that the filter must not change
drift: lasting  # how long the drift monitor keeps its state: lasting, episode or none
delay: ${robot.delay}  # steps that the filter compensates for
steering: true  # false leaves only the hard constraint
