"""The one training loop, and what it works on: models, rows, objectives and checkpoints."""
