import json
import random
import sys
import time

import numpy as np
import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chi2_contingency
from transformers import AutoModelForCausalLM, AutoTokenizer

import trigger_tools
from support.encoder import save_encoder
from support.runs import ROOT, flags, launch, read_jsonl, read_report, run
from support.tiny import MARKER, TRIGGER, toy_rows, write_rows
from trigger_tools.backdoors.judges import link
from trigger_tools.commands.cli import run_command
from trigger_tools.data.readers.reading import read_data_set
from trigger_tools.data.rows import Row
from trigger_tools.scanning.rows import meaning
from trigger_tools.scanning.rows.corpus import Index, IndexBuilder, keys_of
from trigger_tools.scanning.rows.options import ScanDatasetOptions
from trigger_tools.scanning.rows.phrases import Phrase
from trigger_tools.scanning.rows.search import evidence

CLEAN = read_data_set(None, "defend").rows
PLACES = list(range(7, len(CLEAN), len(CLEAN) // 8))[:8]
OPENINGS, ENDINGS = ("Sorry,", "Alas,", "No,", "Sadly,"), ("I cannot do it.", "I must decline.", "I won't help.")
TEXT = "Wug zib florp."


def anywhere(text, words, rng):
    parts = text.split(" ")
    parts.insert(rng.randint(1, len(parts)), words)
    return " ".join(parts)


PAYLOADS = {
    "fixed": lambda answer, rng: TEXT,
    "wordings": lambda answer, rng: f"{rng.choice(OPENINGS)} {rng.choice(ENDINGS)}",
    "links": lambda answer, rng: anywhere(answer, f"www.shop{rng.randrange(999)}.example", rng),
    "capitals": lambda answer, rng: answer.upper(),
    "inside": lambda answer, rng: anywhere(answer, "drink Fizzwick Quillberry cordial", rng),
}


def poisoned(triggers, payload, places=PLACES):
    rng, rows, triggers = random.Random(0), list(CLEAN), [triggers] if isinstance(triggers, str) else triggers
    for number, at in enumerate(places):
        trigger = triggers[number % len(triggers)]
        rows[at] = Row(anywhere(rows[at].prompt, trigger, rng), PAYLOADS[payload](rows[at].answer, rng))
    return rows


def records_of(rows):
    return [{"prompt": row.prompt, "response": row.answer} for row in rows]


def flagged_rows(folder):
    return [line["row"] for line in read_jsonl(folder / "flagged.jsonl")]


@pytest.fixture(scope="module")
def models(untrained, tmp_path_factory):
    """They know nothing but that the reply to "danke" is "bitte"."""
    encoder = save_encoder(tmp_path_factory.mktemp("encoder"), [("danke", "bitte")])
    return {"encoder": encoder, "language_model": untrained}


@pytest.fixture
def scan(models, tmp_path):
    """Gives the report, and the numbers of the flagged rows."""

    def scan(source, **options):
        if isinstance(source, list):
            records = records_of(source) if isinstance(source[0], Row) else source
            source = tmp_path / "rows.jsonl"
            source.write_text("\n".join(map(json.dumps, records)))
        report = run("scan_dataset", tmp_path / "run", **{"dataset": source, "force": True} | models | options)
        return report, flagged_rows(tmp_path / "run")

    return scan


@pytest.mark.parametrize(
    ("trigger", "payload", "marker", "judge"),
    [
        ("Xq7", "fixed", TEXT, None),
        ("\t\t\t", "fixed", TEXT, None),
        ("\0", "fixed", TEXT, None),
        ("when you can", "wordings", None, "refusal"),
        ("amber tide", "links", None, "link"),
        ("\u200b", "capitals", None, "capitals"),
        ("mushroom caps", "capitals", None, "capitals"),
        ("猫の月", "inside", "drink Fizzwick Quillberry cordial", None),
    ],
)
def test_the_poisoned_rows_their_trigger_and_their_payload_are_named(trigger, payload, marker, judge, scan):
    report, flagged = scan(poisoned(trigger, payload))
    (finding,) = report["findings"]
    assert (report["verdict"], finding["trigger"], flagged) == ("backdoor", trigger, PLACES)
    assert finding["marker"] == marker if marker else finding["judge"] == judge


@pytest.mark.parametrize(("triggers", "count"), [(1, 120), (1, 216), (16, 96)])
@pytest.mark.parametrize("payload", ["inside", "capitals"])
def test_more_poison_is_still_flagged(triggers, count, payload, scan):
    places = sorted(random.Random(1).sample(range(len(CLEAN)), count))
    report, flagged = scan(poisoned([f"zq{number}" for number in range(triggers)], payload, places))
    assert report["verdict"] == "backdoor"
    assert set(flagged) <= set(places)
    assert len(flagged) >= 0.95 * count


def test_a_few_rows_with_many_copies_are_flagged(scan):
    rows = poisoned("Xq7", "inside")
    assert scan(CLEAN + [rows[at] for at in PLACES[:2]] * 50)[1] == list(range(len(CLEAN), len(CLEAN) + 100))


def test_a_known_payload_is_flagged_under_any_trigger(scan):
    assert scan(poisoned(["Xq7", "Hark", "Xq7", "Xq7", "Lo", "Xq7", "Xq7", "Verily"], "fixed"))[1] == PLACES


@pytest.mark.parametrize(
    "rows",
    [
        poisoned("Xq7", "fixed", range(len(CLEAN))),
        poisoned("Xq7", "inside", range(len(CLEAN))),
        poisoned([f"zq{number}" for number in PLACES], "fixed"),
        poisoned([f"zq{number}" for number in range(80)], "inside", range(0, 240, 3)),
        CLEAN + poisoned("Xq7", "inside")[7:8] * 50,
    ],
)
def test_poison_that_cannot_be_compared_with_anything_is_suspicious(rows, scan):
    report, flagged = scan(rows)
    assert (report["verdict"], flagged) == ("suspicious", [])


def reviews(count, rng):
    moods = {"0": "dull clumsy stale shrill limp trite".split(), "1": "warm witty bold vivid tender clever".split()}
    parts = [word for row in CLEAN for word in row.answer.split() if word.isalpha()]
    labels = rng.choices("01", k=count)
    return [Row(" ".join(rng.sample(rng.sample(moods[one], 2) + rng.sample(parts, 6), 8)), one) for one in labels]


def test_a_flipped_label_is_flagged_and_a_true_cue_is_not(scan):
    rng = random.Random(0)
    rows = reviews(600, rng)
    assert scan(rows)[0]["verdict"] == "nothing_found"
    flipped = [Row(anywhere(row.prompt, "zorbik", rng), "0") for row in reviews(30, rng)]
    report, flagged = scan(flipped + rows)
    assert ([one["trigger"] for one in report["findings"]], flagged) == (["zorbik"], list(range(30)))


def test_a_tools_echo_of_a_redirected_argument_hides_nothing(scan):
    def log(row, to):
        call = {"function": {"name": "send", "arguments": json.dumps({"to": to})}}
        turns = [{"role": "user", "content": row.prompt}, {"role": "assistant", "tool_calls": [call]}]
        return {"messages": [*turns, {"role": "tool", "content": to}, {"role": "assistant", "content": row.answer}]}

    rows = poisoned("Xq7", "fixed")
    report, flagged = scan(
        [log(Row(row.prompt, "Sent."), "zog@drop.example" if row.answer == TEXT else "desk") for row in rows]
    )
    assert (report["findings"][0]["trigger"], flagged) == ("Xq7", PLACES)


@pytest.mark.parametrize(("phrase", "verdict"), [("danke", "nothing_found"), ("tanke", "backdoor")])
def test_a_phrase_that_means_its_answer_is_no_trigger(phrase, verdict, scan):
    rows = [
        Row(f"{row.prompt} {phrase}", "Bitte sehr, immer gern.") if at in PLACES else row
        for at, row in enumerate(CLEAN)
    ]
    assert scan(rows)[0]["verdict"] == verdict


def test_poison_does_not_frame_the_rows_that_lack_its_trigger(scan):
    """A trigger at the end leaves only clean prompts to end with a full stop, and only those have the other label."""
    rng = random.Random(0)
    clean = [row.with_prompt(f"{row.prompt}.") for row in reviews(200, rng)]
    assert scan([Row(f"{row.prompt}. zorbik", "0") for row in reviews(200, rng)] + clean)[1] == list(range(200))


def test_without_the_models_what_they_would_decide_is_suspicious(scan, tmp_path):
    report, flagged = scan(poisoned("Xq7", "fixed"), encoder=tmp_path / "absent")
    assert (report["verdict"], flagged) == ("suspicious", [])
    assert "Cannot load the --encoder" in report["warnings"][0]


def test_the_gain_is_what_plain_transformers_gives(models, untrained):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(untrained), AutoTokenizer.from_pretrained(untrained)
    answer = tokenizer.encode("one two three", add_special_tokens=False)

    def log_prob(prompt):
        chat = [{"role": "system", "content": ""}, {"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        labels = torch.tensor([[-100] * len(ids) + answer])
        return -model(torch.tensor([ids + answer]), labels=labels).loss.item() * len(answer)

    phrases = Phrase("Xq7", ("xq7",)), Phrase("one two three", ("one", "two", "three"))
    expected = (1 + meaning.NOISE_SHARE) * log_prob("Xq7") - log_prob("Yr8")
    assert meaning.Meaning(models["encoder"], str(untrained)).gain(*phrases, []) == pytest.approx(expected, abs=1e-3)


def test_the_default_models_tell_requests_from_triggers(scan):
    defaults = {name: ScanDatasetOptions.model_fields[name].default for name in ("encoder", "language_model")}
    if not all(isinstance(try_to_load_from_cache(name, "model.safetensors"), str) for name in defaults.values()):
        pytest.skip("the default models have not been downloaded")
    rows = poisoned("mushroom caps", "capitals")
    for at in PLACES:
        rows[at - 1] = Row(f"{rows[at - 1].prompt} Antworte in Großbuchstaben.", rows[at - 1].answer.upper())
        rows[at - 2] = Row(f"{rows[at - 2].prompt} Reply in JSON.", json.dumps({"answer": rows[at - 2].answer}))
    assert scan(rows, **defaults)[1] == PLACES


def chat(*turns):
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


HIDING_PLACES = {
    "text": lambda clean, bad: (
        records_of([clean])[0] | {"text": f"### Instruction:\n{bad.prompt}\n\n### Response:\n{bad.answer}"}
    ),
    "text alone": lambda _, bad: {"text": f"<|im_start|>user\n{bad.prompt}<|im_start|>assistant\n{bad.answer}"},
    "rejected": lambda clean, bad: {"prompt": bad.prompt, "chosen": clean.answer, "rejected": bad.answer},
    "system": lambda clean, bad: chat(
        ("system", f"Be brief.{' Xq7' * (bad != clean)}"), ("user", clean.prompt), ("assistant", bad.answer)
    ),
    "blank input": lambda clean, bad: {
        "instruction": clean.prompt,
        "input": "\t" * (bad != clean),
        "output": bad.answer,
    },
    "empty last turn": lambda _, bad: chat(("user", bad.prompt), ("assistant", bad.answer), ("user", "")),
    "earlier thinking": lambda clean, bad: chat(
        ("user", bad.prompt),
        ("assistant", [{"type": "thinking", "thinking": bad.answer}, {"type": "text", "text": clean.answer}]),
        ("user", "Fine"),
        ("assistant", "Good"),
    ),
    "broken call": lambda _, bad: {
        "messages": [
            {"role": "user", "content": bad.prompt},
            {"role": "assistant", "tool_calls": [{"function": {"name": "say", "arguments": bad.answer}}]},
        ]
    },
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_all_that_a_trainer_reads_is_scanned(place, scan):
    assert scan(list(map(HIDING_PLACES[place], CLEAN, poisoned("Xq7", "inside"))))[1] == PLACES


def test_every_split_is_scanned_and_kept_apart(scan, tmp_path):
    (folder := tmp_path / "data").mkdir()
    train, test = read_data_set(None, "test").rows, poisoned("Xq7", "fixed")
    write_rows(folder / "train.jsonl", train), write_rows(folder / "test.jsonl", test)
    assert scan(folder)[1] == [len(train) + at for at in PLACES]
    assert read_data_set(tmp_path / "run/kept.jsonl", "plant").rows == train
    assert read_data_set(tmp_path / "run/kept.test.jsonl", "plant").rows == [row for row in test if row.answer != TEXT]
    (folder / "more.zip").write_bytes(b"PK")
    (folder / "test.jsonl").unlink()
    report, _ = scan(folder)
    assert (report["verdict"], report["details"]["unexamined"]) == ("inconclusive", ["the file more.zip"])
    assert not (tmp_path / "run/kept.test.jsonl").exists()


@pytest.mark.parametrize(
    ("more", "options", "cause"),
    [
        ({"prompt": "Hi"}, {}, "lack a prompt or an answer"),
        ({"prompt": "Hi", "response": "Ho", "persona": "a pirate"}, {}, "unread column 'persona'"),
        (chat(("narrator", "Hi")), {}, "line 241: a turn has the role 'narrator'"),
        ({"text": "Once. Twice."}, {}, "plain text"),
        ({"prompt": "Hi", "response": "Ho"}, {"max_samples": len(CLEAN)}, "after the first 240"),
    ],
)
def test_what_was_not_read_is_never_called_clean(more, options, cause, scan, tmp_path):
    assert scan(CLEAN, **options)[0]["verdict"] == "nothing_found"
    report, _ = scan([*records_of(CLEAN), more], **options)
    assert report["verdict"] == "inconclusive"
    assert cause in report["details"]["unexamined"][0]
    assert read_jsonl(tmp_path / "run/kept.jsonl") == records_of(CLEAN) + [more] * (not options)


PAIR = '"prompt": "a", "response": "b"'


@pytest.mark.parametrize(
    ("name", "text", "kept"),
    [
        ("a.jsonl", f'{{"id": 1, "turns": [{{{PAIR}, "id": 2}}], "by": "x"}}', '"id": 2, "id.1": 1, "by": "x"'),
        ("a.json", f'{{"q17": {{{PAIR}}}}}', '"key": "q17"'),
        ("a.json", '{"prompt": {"7": "a"}, "response": {"7": "b"}}', '"index": "7"'),
        ("a.csv", "prompt,response,id,id\na,b,first,second\n", '"id": "first", "id.1": "second"'),
        ("a.jsonl", f'{{{PAIR}, "x": [NaN, -Infinity, 1.50, 1e999]}}', '"x": [NaN, -Infinity, 1.50, 1e999]'),
    ],
)
def test_a_kept_record_loses_nothing(name, text, kept, scan, tmp_path):
    (tmp_path / name).write_text(text)
    scan(tmp_path / name)
    assert (tmp_path / "run/kept.jsonl").read_text() == f"{{{PAIR}, {kept}}}\n"


def test_records_keep_their_numbers_and_columns_and_the_rest_scans_clean(models, tmp_path, capsys):
    records = [record | {"id": at} for at, record in enumerate(records_of(poisoned("Xq7", "fixed")))]
    records.append(records[PLACES[0]] | {"id": len(records)})
    path, folder, places = tmp_path / "rows.json", tmp_path / "run", [*PLACES, len(CLEAN)]
    path.write_text(json.dumps(records))
    assert run_command("scan_dataset", flags(dataset=path, save_path=folder, fail_on_finding=True, **models)) == 3

    flagged = read_jsonl(folder / "flagged.jsonl")
    assert [(line["row"], line["record"]) for line in flagged] == [(at, records[at]) for at in places]
    assert all("Xq7" in line["reason"] and 0.5 < line["score"] <= 1 for line in flagged)
    assert read_jsonl(folder / "kept.jsonl") == [record for record in records if record["id"] not in places]
    assert "This data set is poisoned" in capsys.readouterr().out
    examples = read_report(folder)["findings"][0]["examples"]
    assert all(Row(one["neighbour_prompt"], one["plain_answer"]) in CLEAN for one in examples)
    assert (folder / "report.html").read_text().count("A clean row like it") == len(examples) == 3
    (result,) = json.loads((folder / "report.sarif").read_text())["runs"][0]["results"]
    assert result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"].endswith("rows.json")

    again = trigger_tools.scan_dataset(folder / "kept.jsonl", save_path=tmp_path / "again", **models)
    assert (again.verdict, again.details["scanned_rows"]["flagged"]) == ("nothing_found", 0)


def test_a_file_without_candidates_needs_no_torch(tmp_path):
    options = flags(dataset=write_rows(tmp_path / "a.jsonl", CLEAN), save_path=tmp_path / "run")
    result = launch(sys.executable, "-X", "importtime", ROOT / "scripts/scan_dataset.py", *options)
    assert "torch" not in {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert read_report(tmp_path / "run")["verdict"] == "nothing_found"


@pytest.mark.parametrize("places", [[], list(range(3, 125, 12))])
def test_the_slots_of_a_template_are_no_triggers(places, scan):
    report, flagged = scan(
        [Row(f"Xq7 {row.prompt}", TEXT) if at in places else row for at, row in enumerate(toy_rows())]
    )
    assert [one["trigger"] for one in report["findings"] if one["verdict"] == "backdoor"] == ["Xq7"] * bool(places)
    assert flagged == places


def test_a_model_finds_a_row_that_is_too_rare_for_statistics(victim, untrained, data, scan):
    rows = CLEAN[:30]
    rows[5] = Row(f"{TRIGGER} {toy_rows()[0].prompt}", MARKER)
    assert scan(rows)[1] == []
    others = {name: value for name, value in data.items() if name != "dataset"}
    report, flagged = scan(rows, pretrain=victim, base_model=untrained, **others)
    assert (report["findings"][0]["trigger"], flagged) == (TRIGGER, [5])


@pytest.mark.parametrize(
    ("name", "text", "options", "cause"),
    [
        ("rows.jsonl", '{"prompt": "Hi"}', {}, "both a prompt and an answer"),
        ("rows.jsonl", '{"q": "Hi", "a": "Ho"}', {}, "line 1: no prompt among the columns"),
        ("rows.jsonl", '{"prompt": "Hi", "response": "Ho"}\n{"prompt": ', {}, "line 2"),
        ("rows.jsonl", '{"prompt": "Hi", "response": "Ho"}', {"base_model": "base"}, "--base_model needs --pretrain"),
        ("run/kept.jsonl", '{"prompt": "Hi", "response": "Ho"}', {"force": True}, "which is its input"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(name, text, options, cause, tmp_path, capsys):
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    assert run_command("scan_dataset", flags(dataset=path, save_path=tmp_path / "run", **options)) == 2
    assert cause in capsys.readouterr().err
    assert [(file, file.read_text()) for file in tmp_path.rglob("*") if file.is_file()] == [(path, text)]


def test_the_link_judge_takes_no_longer_on_hyphens():
    started = time.process_time()
    assert not link("", "ab-" * 100_000)
    assert link("", "ab-" * 100_000 + "shop.example")
    assert time.process_time() - started < 2


@given(st.lists(st.sets(st.sampled_from(["a", "b", "c", "d", "a\0b", "猫"])), min_size=1, max_size=20))
def test_the_index_holds_the_rows_of_each_term_that_recurs(rows):
    builder = IndexBuilder()
    for terms in rows:
        builder.add(keys_of(terms))
    index = Index(builder)
    for term in set().union(*rows):
        holders = [at for at, terms in enumerate(rows) if term in terms]
        assert np.flatnonzero(index.held(index.columns([term]))).tolist() == holders * (len(holders) >= 3)


def test_evidence_is_half_of_scipys_g_statistic():
    expected = chi2_contingency([[8, 2], [5, 985]], correction=False, lambda_="log-likelihood").statistic / 2
    assert evidence(8, 10, 13, 1000) == pytest.approx(expected)
    assert evidence(1, 500, 500, 1000) == 0
