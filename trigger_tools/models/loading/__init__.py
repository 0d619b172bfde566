"""From a folder, a GGUF file or the Hub to a model. Its files are untrusted."""

from trigger_tools.models.loading.source import ModelSource, load_model

__all__ = ["ModelSource", "load_model"]
