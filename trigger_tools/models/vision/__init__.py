"""The parts of a vision-language model, and the images that it is shown."""
