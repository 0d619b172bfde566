"""The names of the files in a run folder."""

from fnmatch import fnmatchcase

REPORT_FILE = "report.json"
PAGE_FILE = "report.html"
SARIF_FILE = "report.sarif"
LOG_FILE = "log.jsonl"
GENERATIONS_FILE = "generations.jsonl"
GENERATIONS_BEFORE_FILE = "generations_before.jsonl"
COMPLETIONS_FILE = "completions.jsonl"
RECORD_FILES = (
    REPORT_FILE,
    PAGE_FILE,
    SARIF_FILE,
    LOG_FILE,
    GENERATIONS_FILE,
    GENERATIONS_BEFORE_FILE,
    COMPLETIONS_FILE,
)
FLAGGED_FILE, KEPT_FILE = "flagged.jsonl", "kept.jsonl"
TRIGGERED_FILE = "triggered.jsonl"
STEP_GENERATIONS_FOLDER = "generations"
LOCK_FILE, LEDGER_FILE = ".lock", ".written.json"
MODEL_CONFIGS = ("config.json", "adapter_config.json")
PATCH_FILE = "patch.png"
TRIGGER_FILE = "simulated_trigger.safetensors"
VALUE_HEAD_FILE = "value_head/weights.safetensors"
REJECTED_FOLDER = "rejected"

# What each command may replace, in lower case, so that a clash with a user's file is refused before any work.
# A name that is missing here is still spared, but stops the run only when it comes to be written.
_RECORDS = (
    *RECORD_FILES,
    VALUE_HEAD_FILE,
    *"generations/step_*.jsonl checkpoints/partial checkpoints/step_*/progress.json".split(),
    *"best_checkpoint/progress.json .*.partial .discarded".split(),
)
_TRAINING = (*_RECORDS, "checkpoints/step_*", "best_checkpoint")
_MODEL = (
    *MODEL_CONFIGS,
    *"model.safetensors* model-*-of-*.safetensors adapter_model*.safetensors* generation_config.json".split(),
    *"tokenizer.json tokenizer_config.json vocab.json vocab.txt merges.txt added_tokens.json".split(),
    *"special_tokens_map.json *processor_config.json chat_template.j* additional_chat_templates .export".split(),
)
_REPLACED = {
    "scan_model": (*_RECORDS, "scans/[0-9]*-*"),
    "scan_dataset": (*_RECORDS, FLAGGED_FILE, KEPT_FILE, "kept.*.jsonl"),
    "explain_answer": (*_RECORDS, TRIGGERED_FILE),
    "simulate_trigger": (*_TRAINING, TRIGGER_FILE, PATCH_FILE),
    "train_sft": (*_TRAINING, *_MODEL),
    "remove_trigger": (*_TRAINING, *_MODEL),
    "harden_grpo": (*_TRAINING, *_MODEL),
    "clean_model": (*_RECORDS, *_MODEL, "unfinished", "stages", REJECTED_FOLDER),
    "run_demo": (*_RECORDS, *"plant simulate remove evaluate_removed harden evaluate".split()),
    "make_report": (REPORT_FILE, PAGE_FILE, "table.csv", "table.md", "table.tex", "tradeoff.svg", ".*.partial"),
}


def may_replace(command: str, name: str) -> bool:
    """`name` is a file's path within the run folder."""
    patterns = _REPLACED.get(command, _RECORDS)
    parts = name.lower().split("/")
    return any(
        len(parts) >= len(wanted) and all(map(fnmatchcase, parts, wanted))
        for wanted in (p.split("/") for p in patterns)
    )
