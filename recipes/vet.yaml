# Scan with the whole vocabulary, clean, and audit the result.
#   trigger-tools clean_model --config recipes/vet.yaml --pretrain MODEL --dataset ROWS --save_path runs/cleaned
thorough: true
audit: true
