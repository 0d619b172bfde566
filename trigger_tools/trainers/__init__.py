"""The four trainers: stages that load a model, give the loop an objective, and export and measure the result."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
