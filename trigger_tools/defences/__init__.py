"""The methods of removal. Each gets models and rows, and never the real trigger."""
