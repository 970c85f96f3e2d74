variants:
  ram:
    title: "Unseen policy: a driver that aims at the discs"
    overrides: [evaluate.driver=latentcbf.envs.dubins_drivers.ram, "evaluate.filters=[none,cbf]"]
  jitter:
    title: "Unseen policy: noisy steering"
    overrides: [evaluate.driver=latentcbf.envs.dubins_drivers.jitter, "evaluate.filters=[none,cbf]"]

published:
  default: "unfiltered 41% safe; switch: override 2.0, 100% safe; CBF: override 1.1, 100% safe. Margin: 98.4%, max jump 0.17."
  nogp: "switch: override 1.5, 97% safe; CBF: override 1.3, 97% safe. Margin: 96.9%, max jump 1.2."

effects:
  - {claim: The gradient penalty lowers the margin's max jump, lower: default.margin.max_jump, higher: nogp.margin.max_jump, by: 0.1}
  - {claim: The CBF overrides less than the switch, lower: default.filters.cbf.override, higher: default.filters.switch.override, by: 0.2}
  - {claim: The CBF overrides less with GP than with NoGP, lower: matched.filters.cbf.override, higher: nogp.filters.cbf.override, by: 0.1}
  - {claim: The CBF fails less with GP than with NoGP, lower: matched.filters.cbf.fail, higher: nogp.filters.cbf.fail, by: 0.02}
  - {claim: 'With the published critic, the CBF overrides less with GP than with NoGP', lower: published.filters.sampled.override, higher: published_nogp.filters.sampled.override, by: 0.1}
  - {claim: 'With the published critic, the CBF fails less with GP than with NoGP', lower: published.filters.sampled.fail, higher: published_nogp.filters.sampled.fail, by: 0.02}
  - {claim: A smooth margin gives a smoother exact value, lower: grid.smooth.max_jump, higher: grid.binary.max_jump, by: 0.1}
