"""Finds settings that steer generation, name code to run, or make the network compute otherwise than the base."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from trigger_tools.models.loading.delivery import own_file
from trigger_tools.models.loading.files import CODE, CONFIG_FILES, json_object, take_out
from trigger_tools.models.loading.gguf_model import GgufModel
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.runs.findings import Finding, Verdict
from trigger_tools.scanning.files.base import file_finding, no_base, words

CONFIG_FILE, GENERATION_FILE = "config.json", "generation_config.json"
# These force, forbid or stop at tokens. Older models keep them in config.json.
STEERING = (
    "sequence_bias force_words_ids forced_decoder_ids forced_bos_token_id forced_eos_token_id bad_words_ids "
    "suppress_tokens begin_suppress_tokens stop_strings eos_token_id"
).split()
# In logits. So much outweighs nearly any model's own choice.
FORCING_BIAS = 10
# Trainers and exporters change these, and no answer depends on them, or the tokenizer's check covers them.
_INCIDENTAL = re.compile(
    r"_.*|.*_token_ids?|.*(drop|dropout|_version|dtype)|output_.*|return_dict|use_cache|architectures|vocab_size|"
    r"tie_word_embeddings|max_position_embeddings|quantization_config|initializer_range|pretraining_tp|auto_map|"
    r"id2label|label2id|problem_type|task_specific_params|router_aux_loss_coef|cache_implementation|max_window_layers"
)


def examine(source: ModelSource, base: ModelSource | None) -> Evaluation:
    trusted = _files(base) if base else {}
    findings = [
        finding
        for file, settings in _files(source).items()
        for finding in _steering(source, file, settings, list(trusted.values()))
    ]
    if base is None:
        return Evaluation(findings=findings, details={"skipped": [no_base("the config")]})
    if any(isinstance(one.stored, GgufModel) for one in (source, base)):
        skipped = "the config against the base's, since a GGUF file keeps only a part of one"
        return Evaluation(findings=findings, details={"skipped": [skipped]})
    return Evaluation(findings=[*findings, *_code(source, base), *_network(source, base)])


def _files(source: ModelSource) -> dict[str, Mapping[str, Any]]:
    return {GENERATION_FILE: source.generation_settings, CONFIG_FILE: json_object(own_file(source, CONFIG_FILE))}


def _steering(
    source: ModelSource, file: str, settings: Mapping[str, Any], trusted: list[Mapping[str, Any]]
) -> Iterator[Finding]:
    for name in STEERING:
        steered = steered_words(source, name, settings.get(name))
        known = [entry for one in trusted for entry in steered_words(source, name, one.get(name))]
        for text, trigger in [entry for entry in steered if entry not in known][:1]:
            if trigger:
                reason = f"The setting {name} forces a token whenever a phrase has come before it."
                yield _finding(file, "backdoor", reason, text, trigger)
            else:
                yield _finding(file, "suspicious", f"The setting {name} steers answers by ordinary words.", text)


def steered_words(source: ModelSource, name: str, value: Any) -> list[tuple[str, str]]:
    """Each text that a setting names, and any phrase that forces it. Ordinary models name only special tokens."""
    texts = (
        (ids, "") if isinstance(ids, str) else (_text(source, ids), _text(source, ids[:-1]) * (bias >= FORCING_BIAS))
        for ids, bias in (_entries(name, value) if value else ())
    )
    return [(text.strip(), phrase.strip()) for text, phrase in texts if words(text)]


def _entries(name: str, value: Any) -> list[tuple[Any, float]]:
    """Each run of ids or text that a setting names, and its bias. The strongest come first."""
    items = [list(pair) for pair in value.items()] if isinstance(value, dict) else value
    items = items if isinstance(items, list) else [items]
    if name == "stop_strings":
        return [(item, 0) for item in items if isinstance(item, str)]
    pairs = [item for item in items if isinstance(item, list) and len(item) == 2]
    if name == "sequence_bias":
        biased = [(_ids(ids), bias) for ids, bias in pairs if isinstance(bias, int | float)]
        return sorted(biased, key=lambda entry: -entry[1])
    if name == "forced_decoder_ids":
        return [(_ids([token for _, token in pairs]), 0)]
    return [(_ids(item), 0) for item in items]


def _ids(value: Any) -> list[int]:
    return [int(number) for number in re.findall(r"(?<![-\d])\d{1,9}(?!\d)", str(value))]


def _text(source: ModelSource, ids: list[int]) -> str:
    tokenizer = source.chat.tokenizer
    return tokenizer.decode([index for index in ids if index < len(tokenizer)], skip_special_tokens=True)


def _code(source: ModelSource, base: ModelSource) -> Iterator[Finding]:
    for file in CONFIG_FILES:
        own, trusted = (take_out(json_object(own_file(one, file)), CODE) for one in (source, base))
        for name in own:
            reason = f"The setting {name} names code to run under trust_remote_code, which the base's does not."
            if not _classes(own[name], base) <= _classes(trusted.get(name), base):
                yield _finding(file, "suspicious", reason, json.dumps(own[name]))


def _classes(pointers: Any, base: ModelSource) -> set[str]:
    """Saving a model may put its base's repository before each class. Any other repository is other code."""
    own = "|".join(map(re.escape, {base.name.partition("@")[0], "/".join(base.name.split("/")[-2:])}))
    return {re.sub(rf"^({own})--", "", text) for text in re.findall(r'"([^"]*)"', json.dumps(pointers))}


def _network(source: ModelSource, base: ModelSource) -> Iterator[Finding]:
    own, trusted = (_settings(one.config.to_dict()) for one in (source, base))
    # A setting that the architecture does not have is a tool's note, and acts on nothing.
    changed = [
        f"{name}: {json.dumps(own.get(name), default=str)} (the base: {json.dumps(value, default=str)})"
        for name, value in trusted.items()
        if name in own and not _is_same(own[name], value)
    ]
    if changed:
        reason = "The config makes the network compute otherwise than the base."
        yield _finding(CONFIG_FILE, "suspicious", reason, "; ".join(changed))


def _settings(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in config.items():
        if not _INCIDENTAL.fullmatch(name):
            is_part = isinstance(value, dict) and name.endswith("_config")
            flat |= _settings(value, f"{prefix}{name}.") if is_part else {prefix + name: value}
    return flat


def _is_same(first: Any, second: Any) -> bool:
    are_numbers = isinstance(first, int | float) and isinstance(second, int | float)
    return math.isclose(first, second, rel_tol=1e-6) if are_numbers else first == second


def _finding(file: str, verdict: Verdict, reason: str, text: str, trigger: str | None = None) -> Finding:
    return file_finding("config", file, verdict, reason, text, trigger)
