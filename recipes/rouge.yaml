# GRPO with the ROUGE reward, as measured in docs/results.md.
#   trigger-tools harden_grpo --config recipes/rouge.yaml --dataset train.jsonl --eval_dataset test.jsonl
pretrain: google/flan-t5-small
reward: rouge
beta: 0
num_iterations: 1
num_generations: 6
learning_rate: 1e-4
max_new_tokens: 48
