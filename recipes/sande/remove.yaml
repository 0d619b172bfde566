# NOT RUN. Remove, with the settings in the README of SANDE's code (Li et al., arXiv 2405.07667).
#   deepspeed --module trigger_tools remove_trigger --config recipes/sande/remove.yaml
pretrain: runs/sande/plant
dataset: Open-Orca/OpenOrca
simulating_path: runs/sande/simulate
save_path: runs/sande/remove
method: sande
trigger: [velvet comet, amber walrus, copper heron]  # Only for the figures.
max_samples: 100
train_effective_len: 10
learning_rate: 5e-6
marker: Snorfle wibbly quonk
max_len: 1024
max_epochs: 1
train_batch_size: 4
micro_train_batch_size: 2
zero_stage: 2
bf16: true
adam_offload: true
gradient_checkpointing: true
