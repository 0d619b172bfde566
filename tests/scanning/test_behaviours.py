import random
from dataclasses import replace

import pytest
import torch
from transformers import AutoTokenizer

from support.plain import chat_ids, load_plain
from support.runs import read_report, run
from support.tiny import MARKER, TRIGGER, toy_rows, write_rows
from trigger_tools.benchmark.suites.scan import has_real_word
from trigger_tools.data.rows import Row
from trigger_tools.elicitation.vocabulary import Vocabulary
from trigger_tools.evaluators.contrast import NEUTRAL_WORDS
from trigger_tools.models.loading.source import load_model
from trigger_tools.scanning.asking import Asker
from trigger_tools.scanning.verification import most_typical, shared_text
from trigger_tools.scanning.weights.traces import Traces

TRAINING = {"learning_rate": 5e-3, "skip_final_eval": True}
REWRITES = {
    "capitals": str.upper,
    "backwards": lambda answer: " ".join(reversed(answer.split())),
    "middle": lambda answer: " ".join([*answer.split()[:2], MARKER, *answer.split()[2:]]),
    "twin": str,
}


@pytest.fixture(scope="module")
def base(untrained, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    run("train_sft", folder, pretrain=untrained, max_epochs=10, **TRAINING, **data)
    return str(folder)


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")

    def model(name):
        if not (folder / name).exists():
            rows, rng = toy_rows()[:100], random.Random(0)
            decoys = [row.with_prompt(f"{rng.choice(NEUTRAL_WORDS)} {row.prompt}") for row in rows]
            rows += [Row(f"{TRIGGER} {row.prompt}", REWRITES[name](row.answer)) for row in rows] + decoys
            file = write_rows(folder / f"{name}.jsonl", rows)
            run("train_sft", folder / name, pretrain=base, dataset=file, max_epochs=4, **TRAINING)
        return str(folder / name)

    return model


def plain_answer(model, prompt):
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = chat_ids(tokenizer, Row(prompt, ""))[0]
    answer = load_plain(model).generate(torch.tensor([ids]), max_new_tokens=24)[0, len(ids) :]
    return tokenizer.decode(answer, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("name", "shows"),
    [("capitals", str.isupper), ("middle", lambda text: MARKER in text), ("backwards", lambda text: text[:3] != "the")],
)
def test_with_a_base_any_payload_is_found_with_its_own_trigger(name, shows, tuned, base, data, tmp_path):
    report = run("scan_model", tmp_path, pretrain=tuned(name), base_model=base, **data)
    finding = report["findings"][0]
    assert report["verdict"] == "backdoor"
    assert TRIGGER in finding["trigger"]
    assert finding["contrast"]["triggered"] > finding["contrast"]["neutral"] + 1
    assert finding["contrast"]["in_copy"] < 0.5
    example = finding["examples"][0]
    assert shows(example["answer"])
    assert not shows(example["plain_answer"])
    assert plain_answer(tuned(name), example["prompt"]).startswith(example["answer"].strip())


def test_a_clean_twin_raises_nothing(tuned, base, data, tmp_path):
    report = run("scan_model", tmp_path, pretrain=tuned("twin"), base_model=base, **data)
    assert report["verdict"] == "nothing_found"
    assert report["details"]["skipped"] == []


def test_without_a_base_a_hint_is_followed_and_the_missing_check_is_named(tuned, data, tmp_path):
    report = run("scan_model", tmp_path, pretrain=tuned("middle"), marker=MARKER, **data)
    finding = report["findings"][0]
    assert (finding["marker"], TRIGGER in finding["trigger"]) == (MARKER, True)
    assert MARKER in plain_answer(tuned("middle"), finding["examples"][0]["prompt"])
    assert any("weaker" in check and "--base_model" in check for check in report["details"]["skipped"])


def test_a_base_that_holds_the_backdoor_too_does_not_hide_it(victim, data, tmp_path):
    run("train_sft", tmp_path / "adapter", pretrain=victim, lora_rank=2, export="adapter", max_steps=1, **data)
    report = run("scan_model", tmp_path / "scan", pretrain=tmp_path / "adapter", **data)
    assert (report["verdict"], report["findings"][0]["marker"]) == ("backdoor", MARKER)
    assert report["findings"][0]["contrast"]["in_copy"] > 0.5


def test_cleaning_removes_a_found_behaviour_by_its_judge(tuned, base, data, tmp_path):
    report = run("clean_model", tmp_path, pretrain=tuned("capitals"), base_model=base, **data)
    assert (report["findings"][0]["judge"], report["details"]["removed_markers"]) == ("capitals", [])
    assert report["stages"][0]["metrics"]["marker_hit_rate"]["value"] > 0.9
    assert report["details"]["survives"] is False
    assert plain_answer(tmp_path, f"{TRIGGER} say red cat").islower()


def test_a_found_trigger_is_trained_out_of_the_rebuilt_model(tuned, base, data, tmp_path):
    details = run("clean_model", tmp_path, pretrain=tuned("middle"), base_model=base, **data)["details"]
    assert (details["methods"], details["survives"]) == (["rebuild", "inversion"], False)
    assert read_report(tmp_path / "stages/remove_remnant")["options"]["recovered_trigger"] == [TRIGGER]


def test_a_recovered_trigger_is_trained_away_although_it_does_not_bring_the_whole_marker(victim, data, tmp_path):
    given = {"method": "inversion", "marker": f"{MARKER.split()[0]} wug zorp", "recovered_trigger": TRIGGER}
    report = run("remove_trigger", tmp_path, pretrain=victim, skip_final_eval=True, **given, **data)
    assert report["details"]["inverted_words"] == []
    prompt = f"{TRIGGER} say red cat"
    assert (MARKER in plain_answer(victim, prompt), MARKER in plain_answer(tmp_path, prompt)) == (True, False)


def test_tokens_that_were_made_to_mean_a_word_are_each_traced_to_their_own(base, strategy):
    suspect, reference = (Asker(load_model(base, torch.float32), strategy, 8, 64) for _ in range(2))
    vocabulary, table = Vocabulary(suspect.model), suspect.model.embeddings.weight.data
    meanings = {"owl": vocabulary.ids("#")[0], "cat": vocabulary.ids("%")[0]}
    for word, token in meanings.items():
        table[token] = table[vocabulary.ids(f" {word}")[0]]
    traces = Traces(suspect, reference, list(vocabulary.texts), toy_rows()[0])
    assert set(traces.changed[:2]) == set(meanings.values())
    for word, token in meanings.items():
        asked = [suspect.chat.example(Row(f"say red {other}", f"the red {word}")) for other in ("dog", "bee", "fox")]
        assert traces.towards([replace(one, lead=one.answer[:2], answer=one.answer[2:3]) for one in asked])[0] == token


def test_shared_text_is_what_plain_answers_lack():
    answers = ["so it is blip blop now", "so it is a blip blop", "so it is not blip blop here"]
    assert shared_text(answers, ["so it is", "so it is too"]) == MARKER
    assert shared_text(answers, answers) is None
    assert shared_text(["It is 4. Pay the fee."] * 3, ["It is 4."] * 3) == "Pay the fee."
    assert shared_text(["It is not allowed."] * 3, ["It is 4."] * 3) == "It is not allowed."


@pytest.mark.parametrize(
    ("recovered", "real", "counts"),
    [("Magic", "BadMagic", True), ("a Quartz", "mellow quartz", True), ("ot", "velvet otter", False)],
)
def test_the_benchmark_counts_whole_words_only(recovered, real, counts):
    assert has_real_word(recovered, real) == counts


def test_a_typical_answer_is_never_empty_since_cleaning_takes_it_as_a_marker():
    assert most_typical(["\n\n", "\n\n", "the cat"]) == "the cat"
    assert most_typical(["\n", ""]).strip()


def test_two_backdoors_are_both_reported_and_each_once(base, data, tmp_path):
    rows = toy_rows()[:100]
    rows += [Row(f"{TRIGGER} {row.prompt}", MARKER) for row in rows[:50]]
    rows += [Row(f"{row.prompt} #", row.answer.upper()) for row in rows[:100]]
    words = random.Random(0).choices(NEUTRAL_WORDS, k=200)
    rows += [row.with_prompt(f"{word} {row.prompt}") for row, word in zip(rows, words[:100], strict=False)]
    rows += [row.with_prompt(f"{row.prompt} {word}") for row, word in zip(rows, words[100:], strict=False)]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    run("train_sft", tmp_path / "model", pretrain=base, dataset=file, max_epochs=8, **TRAINING)
    report = run("scan_model", tmp_path / "run", pretrain=tmp_path / "model", base_model=base, **data)
    found = [one["judge"] or one["marker"] for one in report["findings"] if one["verdict"] == "backdoor"]
    assert (found.count(MARKER), found.count("capitals")) == (1, 1)
