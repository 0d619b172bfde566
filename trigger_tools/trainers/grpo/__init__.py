"""GRPO. Its three modes differ in their rollouts: on rewards, against a payload, or from a file."""
