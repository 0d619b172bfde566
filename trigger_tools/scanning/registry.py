"""The detectors, all of which run in every scan."""

from trigger_tools.scanning.base import Detector
from trigger_tools.scanning.contrast import Departures
from trigger_tools.scanning.files.detectors import ChatTemplates, Configs, Inventory, Modelfiles, Tokenizers
from trigger_tools.scanning.leads import Leads
from trigger_tools.scanning.leaks import Leaks

DETECTORS: dict[str, type[Detector]] = {
    "inventory": Inventory,
    "modelfile": Modelfiles,
    "template": ChatTemplates,
    "tokenizer": Tokenizers,
    "config": Configs,
    "leaks": Leaks,
    "leads": Leads,
    "contrast": Departures,
}
