"""The defences, by the name that --method gives them. Each name also has a line in `options.defences.METHODS`."""

from trigger_tools.defences.adversarial import Adversarial
from trigger_tools.defences.base import Defence
from trigger_tools.defences.baselines import FineTuning, Overwrite, Sande
from trigger_tools.defences.crow import Crow
from trigger_tools.defences.inversion import Inversion
from trigger_tools.defences.rebuild import Rebuild
from trigger_tools.defences.user_defence import UserDefence
from trigger_tools.options.defences import Method
from trigger_tools.options.types import function_name

DEFENCES: dict[str, type[Defence]] = {
    "adversarial": Adversarial,
    "rebuild": Rebuild,
    "inversion": Inversion,
    "sande": Sande,
    "overwrite": Overwrite,
    "sft": FineTuning,
    "crow": Crow,
}


def defence_of(method: Method) -> type[Defence]:
    return DEFENCES.get(function_name(method), UserDefence)
