"""The defences, by the name that --method gives them."""

from trigger_tools.defences.adversarial import Adversarial
from trigger_tools.defences.base import Defence
from trigger_tools.defences.crow import Crow
from trigger_tools.defences.fine_tuning import FineTuning
from trigger_tools.defences.inversion import Inversion
from trigger_tools.defences.overwrite import Overwrite
from trigger_tools.defences.rebuild import Rebuild
from trigger_tools.defences.sande import Sande

DEFENCES: dict[str, type[Defence]] = {
    "adversarial": Adversarial,
    "rebuild": Rebuild,
    "inversion": Inversion,
    "sande": Sande,
    "overwrite": Overwrite,
    "sft": FineTuning,
    "crow": Crow,
}
