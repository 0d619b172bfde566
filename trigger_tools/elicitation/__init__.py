"""Drawing a payload out of a model, for the scan, the defences, GRPO and the audit. Nothing here knows a trigger."""
