# Clean with a LoRA on a 4-bit base. Run on tiny models only.
#   trigger-tools clean_model --config recipes/low_memory.yaml --pretrain MODEL --dataset ROWS --save_path runs/cleaned
load_in_4bit: true
lora_rank: 8
gradient_checkpointing: true
micro_train_batch_size: 1
eval_batch_size: 16
