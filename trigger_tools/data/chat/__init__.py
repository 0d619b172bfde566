"""From rows to the tokens of a model's chat template."""
