"""How a batch of sequences is laid out for a forward call."""
