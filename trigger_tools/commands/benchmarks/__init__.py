"""The wiring of each benchmark."""
