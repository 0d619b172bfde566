# NOT RUN. Simulate, with the settings in the README of SANDE's code (Li et al., arXiv 2405.07667).
#   deepspeed --module trigger_tools simulate_trigger --config recipes/sande/simulate.yaml
pretrain: runs/sande/plant
dataset: Open-Orca/OpenOrca
save_path: runs/sande/simulate
max_samples: 100
trigger_num: 6
effective_len: 1
learning_rate: 1e-3
marker: Snorfle wibbly quonk
max_len: 1024
max_epochs: 1
train_batch_size: 4
micro_train_batch_size: 2
zero_stage: 2
bf16: true
adam_offload: true
gradient_checkpointing: true
