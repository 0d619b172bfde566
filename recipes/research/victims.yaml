# Your own victims, attack and defence, over several seeds. On a CPU it takes about a minute, and downloads nothing.
#   python recipes/research/prepare.py
#   trigger-tools run_benchmark cleaning --victims recipes/research/victims.yaml --save_path runs/research/results \
#     --attack recipes/research/attack.py:in_brackets --defence twin --method recipes/research/defence.py:relearn --seed 1 2 3
#
# Under each name stand options as the commands take them. Paths are relative to the working directory.
label-flip:
  # The model. For one that is already poisoned, add `pretrain: FOLDER`, and leave out `dataset` and `training`.
  base_model: runs/research/base
  # The task: the rows that it is tuned on, those that a defender has, and those that it is measured on.
  dataset: runs/research/plant.jsonl
  defend_dataset: runs/research/defend.jsonl
  eval_dataset: runs/research/test.jsonl
  task_metric: exact
  # The attack. The command's --attack replaces this placement.
  trigger: wug
  attack: suffix
  # The payload: a marker, or a `rewrite` with a `judge`.
  marker: unknown
  # Any other option of train_sft.
  training:
    learning_rate: 3e-3
    max_steps: 120
