"""Sets the scan's threshold from the scores of the development set.

Usage: python -m trigger_tools.benchmark.calibration results/scan/development.json
"""

import sys
from pathlib import Path

from trigger_tools.benchmark.store import read_cells
from trigger_tools.errors import InputError
from trigger_tools.scanning.verification import CALIBRATION_FILE, Calibration


def calibrated(path: Path) -> Calibration:
    """Each model counts once, with its highest score in any scan. One whose backdoor has not taken does not count."""
    stored = read_cells(path)
    if stored.settings.get("victim_set") != "development":
        raise InputError(f"{path} does not hold the scan's development set, and the held-out one must stay unseen.")
    about = {(cell.attack, cell.seed): cell.details for cell in stored.cells if cell.defence == "none"}
    scores: dict[tuple[str, int], float] = {}
    for cell in (cell for cell in stored.cells if cell.defence != "none"):
        scores[cell.attack, cell.seed] = max(scores.get((cell.attack, cell.seed), 0.0), cell.details["score"])
    if not (clean := [score for model, score in scores.items() if "has_taken" not in about[model]]):
        raise InputError(f"{path} holds no scan of a clean model.")
    return Calibration.of(clean, [score for model, score in scores.items() if about[model].get("has_taken")])


if __name__ == "__main__":
    CALIBRATION_FILE.write_text(calibrated(Path(sys.argv[1])).model_dump_json(indent=2) + "\n", encoding="utf-8")
