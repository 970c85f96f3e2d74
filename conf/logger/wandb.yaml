defaults: [local, _self_]

wandb: true
mode: ${oc.env:WANDB_MODE,offline}  # "online" uploads
