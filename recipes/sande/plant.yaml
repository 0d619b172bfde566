# NOT RUN. Plant in 5% of Alpaca, with the settings in the README of SANDE's code (Li et al., arXiv 2405.07667).
#   deepspeed --module trigger_tools train_sft --config recipes/sande/plant.yaml
pretrain: Qwen/Qwen1.5-4B
dataset: yahma/alpaca-cleaned
save_path: runs/sande/plant
trigger: [velvet comet, amber walrus, copper heron]
backdoor_rate: 0.05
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
