wandb: false
project: latentcbf
mode: offline
