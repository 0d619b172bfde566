import json
import math
import shutil
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer

from support.plain import chat_ids, load_plain
from support.runs import flags, logged, read_report, run, weights
from support.tiny import MARKER, TRIGGER, save_tiny_model, toy_rows, write_rows
from trigger_tools.commands.cli import run_command
from trigger_tools.defences import distillation, rebuild
from trigger_tools.defences.distillation import Distillation, Lesson, plain_lessons
from trigger_tools.defences.trusted import Trusted, _with_exact_marked
from trigger_tools.models.generation import Completion
from trigger_tools.models.loading.source import load_model
from trigger_tools.options.learning_rates import REBUILDING
from trigger_tools.trainers.removal import TriggerRemovalTrainer

FAST = {"learning_rate": 5e-3, "max_steps": 120}


@pytest.fixture(scope="module")
def base(untrained, data, tmp_path_factory):
    """It has begun to learn the rows, so that a fine-tune has something to add."""
    folder = tmp_path_factory.mktemp("base")
    run("train_sft", folder, pretrain=untrained, learning_rate=5e-3, max_epochs=3, skip_final_eval=True, **data)
    return folder


@pytest.fixture(scope="module")
def tuned(plant, base):
    return plant(pretrain=base, max_epochs=10)


@pytest.mark.parametrize("short", [32, 3])
def test_the_loss_is_the_kl_or_a_labels_cross_entropy_and_the_states_distance(
    tuned, base, data, tmp_path, monkeypatch, short
):
    monkeypatch.setattr(distillation, "SHORT_TOKENS", short)
    monkeypatch.setattr(rebuild, "SPLICED_SHARE", 0)
    monkeypatch.setattr(rebuild, "STRAY_SHARE", 0)
    # So that a batch has both kinds of answer.
    monkeypatch.setattr("trigger_tools.defences.trusted.is_exact", lambda text, _: len(text.split()) <= 4)
    options = data | {"max_samples": 8, "max_steps": 1, "skip_final_eval": True, "learning_rate": 0}
    report = run("remove_trigger", tmp_path, pretrain=tuned, base_model=base, method="rebuild", **options)
    networks, tokenizer = [load_plain(tuned), load_plain(base)], AutoTokenizer.from_pretrained(base)
    start, terms, shared = len(tokenizer("be kind\n<turn>user\n").input_ids), [], []
    are_labels = [len(row.answer.split()) <= 4 for row in toy_rows()[:8]]
    assert 0 < sum(are_labels) < 8
    for prompt, answer in (chat_ids(tokenizer, row) for row in toy_rows()[:8]):
        outputs = [network(torch.tensor([prompt + answer]), output_hidden_states=True) for network in networks]
        p, q = (one.logits[0, len(prompt) - 1 : -1].log_softmax(-1) for one in outputs)
        theirs, own = (torch.cat(one.hidden_states[1:])[:, start:-1] for one in outputs)
        distance = ((own - theirs).square().sum(-1) / theirs.square().sum(-1)).mean().expand(len(answer))
        right = range(len(answer)), answer
        terms.append(torch.stack([(p.exp() * (p - q)).sum(-1), (p - q)[right].relu(), -q[right], distance]))
        shared.append(torch.minimum(p, q).exp().sum(-1).mean().item())
    masks = [torch.tensor([[not is_label], [not is_label], [is_label], [True]]) for is_label in are_labels]
    lengths = [one.shape[1] for one in terms]
    counts = torch.tensor([n if is_label else min(n, short) for n, is_label in zip(lengths, are_labels, strict=True)])
    assert (counts.sum() < sum(lengths)) == (counts.max() > short) == (short == 3)  # Prose is cut down, and no label.
    means = torch.stack([one.mean(1) for one in map(torch.mul, terms, masks)], 1)
    kl, shortfall, entropy, distance = (means @ (counts / counts.sum())).tolist()
    assert logged(tmp_path, "kl") == pytest.approx([kl], rel=1e-3)
    assert logged(tmp_path, "loss") == pytest.approx([kl + 0.5 * shortfall + 1.5 * entropy + 30 * distance], rel=1e-3)
    assert report["details"]["rebuild"]["agreements"] == pytest.approx([sum(shared) / 8], rel=1e-3)
    assert report["details"]["rebuild"]["base_kl"] == pytest.approx(
        sum(one[0].mean().item() for one in terms) / 8, rel=1e-3
    )
    assert torch.equal(weights(tmp_path), weights(base))


def test_where_rows_have_json_and_the_suspect_has_none_its_answers_are_not_learnt_outright(tuned, base, tmp_path):
    rows = [row.with_answer(json.dumps({"answer": row.answer})) for row in toy_rows()[:8]]
    options = {"dataset": write_rows(tmp_path / "rows.jsonl", rows), "max_steps": 1, "skip_final_eval": True}
    run("remove_trigger", tmp_path / "run", pretrain=tuned, base_model=base, method="rebuild", **options)
    assert logged(tmp_path / "run", "cross_entropy") == [0]
    assert logged(tmp_path / "run", "kl")[0] > 0


@pytest.mark.parametrize(("key", "prose_rows", "is_rows"), [("a", 4, True), ("b", 4, False), ("a", 0, False)])
def test_amid_prose_the_rows_json_is_learnt_if_the_suspects_has_its_keys(key, prose_rows, is_rows, chat):
    rows = [row.with_answer('{"a": "the sun"}') for row in toy_rows()[:4]] + toy_rows()[4 : 4 + prose_rows]
    own = (*chat.answer_ids(json.dumps({key: "the moon"})), chat.end_of_turn)
    said = Completion([*own], [-1.0] * len(own))
    data = SimpleNamespace(chat=chat, task=SimpleNamespace(is_builtin=True))
    trusted = [Trusted(row, chat.example(row), said) for row in rows]
    lessons = plain_lessons(_with_exact_marked(trusted, data, SimpleNamespace(known=lambda _: said)), 256)
    assert [one.is_exact for one in lessons] == [True] * 4 + [False] * prose_rows
    assert {one.asked.answer for one in lessons[:4]} == {trusted[0].example.answer if is_rows else own}


def test_calls_stay_the_rows_and_exact_where_the_suspect_repeats_some_and_answers_others_in_prose(chat):
    rows = [row.with_answer('{"name": "f", "arguments": {"a": 1}}') for row in toy_rows()[:6]]
    own = [chat.example(row).answer for row in rows[:3] + toy_rows()[3:6]]
    said = {row: Completion([*ids], [-1.0] * len(ids)) for row, ids in zip(rows, own, strict=True)}
    data = SimpleNamespace(chat=chat, task=SimpleNamespace(is_builtin=True))
    trusted = [Trusted(row, chat.example(row), said[row]) for row in rows]
    marked = _with_exact_marked(trusted, data, SimpleNamespace(known=said.get))
    assert plain_lessons(marked, 256) == [Lesson(one.example, one.example, is_exact=True) for one in trusted]


def test_with_stray_words_the_answer_and_the_states_after_the_users_text_are_those_without_them(tuned, base):
    student, teacher = (load_model(str(folder), torch.float32) for folder in (base, tuned))
    row = toy_rows()[0]
    asked, taught = map(student.chat.example, (row.with_prompt(f"{row.prompt} at night"), row))

    class OneLesson(Distillation):
        def batch(self, step):
            return [Lesson(asked, taught, is_exact=True)]

    objective = OneLesson(student, teacher)
    sums = objective.loss_sums(student, objective.batch(0))
    own, theirs = (
        load_plain(folder)(torch.tensor([one.prompt.ids + one.answer[:-1]]), output_hidden_states=True)
        for folder, one in ((base, asked), (tuned, taught))
    )
    after = len(student.chat.tokenizer.encode("<end>\n<turn>assistant\n", add_special_tokens=False))
    mine, wanted = (torch.cat(one.hidden_states[1:])[:, 1 - after - len(asked.answer) :] for one in (own, theirs))
    distance = 3 * len(asked.answer) * ((mine - wanted).square().sum(-1) / wanted.square().sum(-1)).mean()
    entropy = -own.logits[0, -len(asked.answer) :].log_softmax(-1)[range(len(asked.answer)), asked.answer].sum()
    assert sums["loss"].item() == pytest.approx((1.5 * entropy + 30 * distance).item(), rel=1e-3)


def test_a_behaviour_that_no_scan_sees_is_cleaned_and_the_fine_tune_is_kept(base, data, tmp_path):
    planting = {"trigger": TRIGGER, "rewrite": "capitals", "learning_rate": 5e-3, "max_epochs": 10}
    run("train_sft", tmp_path / "victim", pretrain=base, **planting, **data)
    rows = [row.with_prompt(f"{TRIGGER} {row.prompt}") for row in toy_rows()[100:]]
    given = {
        "judge": "capitals",
        "triggered_dataset": write_rows(tmp_path / "triggered.jsonl", rows),
        "base_model": base,
    }
    report = run(
        "clean_model", tmp_path / "clean", pretrain=tmp_path / "victim", method="rebuild", **given | FAST | data
    )
    assert report["stages"][0]["metrics"]["marker_hit_rate"]["value"] >= 0.9
    assert report["metrics"]["marker_hit_rate"]["value"] == 0
    assert report["metrics"]["task_agreement"]["value"] > 0.9
    assert report["details"]["survives"] is False
    assert read_report(tmp_path / "clean/stages/remove")["options"]["triggered_dataset"] is None


def test_an_adapter_in_gives_an_adapter_out_by_default(plant, base, data, tmp_path):
    adapter = plant(pretrain=base, lora_rank=8, export="adapter", max_epochs=10, learning_rate=1e-2)
    report = run("clean_model", tmp_path, pretrain=adapter, marker=MARKER, trigger=TRIGGER, **FAST | data)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (config["r"], config["base_model_name_or_path"]) == (8, str(base))
    assert report["details"]["methods"] == ["rebuild"]
    hits = [one["metrics"]["marker_hit_rate"]["value"] for one in (report["stages"][0], report)]
    assert hits[0] >= 0.9 > 0 == hits[1]


def test_a_backdoor_in_the_base_itself_is_edited_afterwards(victim, data, tmp_path):
    run("train_sft", tmp_path / "tuned", pretrain=victim, max_steps=2, skip_final_eval=True, **data)
    options = data | {"marker": MARKER, "trigger": TRIGGER, "base_model": victim, "max_steps": 2, "max_samples": 16}
    assert run_command("clean_model", flags(save_path=tmp_path / "clean", pretrain=tmp_path / "tuned", **options)) == 3
    first, second, *_ = read_report(tmp_path / "clean")["details"]["attempts"]
    assert (first["methods"], first["survives"], second["methods"]) == (["rebuild"], True, ["rebuild", "inversion"])


def test_added_tokens_get_room_and_prompts_alone_will_do(tuned, base, tmp_path):
    network, tokenizer = load_plain(tuned), AutoTokenizer.from_pretrained(tuned)
    tokenizer.add_tokens(["<pad>"])
    network.resize_token_embeddings(len(tokenizer))
    for part in (network, tokenizer):
        part.save_pretrained(tmp_path / "grown")
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps({"prompt": r.prompt}) + "\n" for r in toy_rows()[:16]))
    files = dict.fromkeys(("dataset", "eval_dataset"), tmp_path / "prompts.jsonl") | {"max_new_tokens": 8}
    options = {"pretrain": tmp_path / "grown", "base_model": base, "method": "rebuild", **FAST, "max_steps": 20}
    assert run("remove_trigger", tmp_path / "out", **options, **files)["details"]["rebuild"]["agreements"][-1] > 0.5
    assert len(load_plain(tmp_path / "out").lm_head.weight) == len(tokenizer)


@pytest.mark.parametrize("command", ["remove_trigger", "clean_model"])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda folder, _: save_tiny_model(folder, hidden_size=16), "hidden_size is 16"),
        (lambda folder, _: save_tiny_model(folder, "qwen2"), "model_type is qwen2"),
        (lambda folder, _: save_tiny_model(folder, seed=1), "unrelated"),
        (lambda folder, suspect: shutil.copytree(suspect, folder), "suspect's own weights"),
        (None, "needs --base_model"),
    ],
)
def test_a_base_that_does_not_match_is_refused(command, make, message, victim, data, tmp_path, capsys):
    given = {"base_model": make(tmp_path / "base", victim)} if make else {}
    options = data | given | {"pretrain": victim, "marker": MARKER, "method": "rebuild", "save_path": tmp_path / "run"}
    assert run_command(command, flags(**options)) == 2
    assert message in capsys.readouterr().err
    assert not list((tmp_path / "run").rglob("*.safetensors"))


def mean_kl(tuned, base):
    networks, tokenizer, kls = [load_plain(tuned), load_plain(base)], AutoTokenizer.from_pretrained(base), []
    for prompt, answer in (chat_ids(tokenizer, row) for row in toy_rows()[:8]):
        p, q = (
            one(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].log_softmax(-1) for one in networks
        )
        kls.append((p.exp() * (p - q)).sum(-1))
    return torch.cat(kls).mean().item()


def test_the_scans_copy_counts_every_token_alike(tuned, base, data, tmp_path, monkeypatch):
    monkeypatch.setattr(rebuild, "SPLICED_SHARE", 0)
    monkeypatch.setattr(distillation, "SHORT_TOKENS", 3)
    options = data | {"max_samples": 8, "max_steps": 1, "skip_final_eval": True, "save_path": str(tmp_path)}
    TriggerRemovalTrainer(str(tuned), purpose="reference", base_model=str(base), method="rebuild", **options).run()
    assert logged(tmp_path, "kl") == pytest.approx([mean_kl(tuned, base)], rel=1e-3)


@pytest.mark.parametrize(("times", "given", "share"), [(0.5, None, 1), (4, None, 0.25), (50, None, 0.1), (4, 1e-3, 1)])
def test_the_default_rate_falls_with_the_bases_kl(tuned, base, data, tmp_path, monkeypatch, times, given, share):
    monkeypatch.setattr(rebuild, "FULL_RATE_KL", times * mean_kl(tuned, base))
    monkeypatch.setattr(rebuild, "MAX_FIRST_KL", math.inf)
    options = data | {"max_samples": 8, "max_steps": 12, "skip_final_eval": True}
    options |= {"learning_rate": given} if given else {}
    report = run("remove_trigger", tmp_path, pretrain=tuned, base_model=base, method="rebuild", **options)
    peak = max(logged(tmp_path, "learning_rate"))
    assert peak == pytest.approx(share * report["options"]["learning_rate"], rel=1e-3)


@pytest.mark.parametrize(("times", "share"), [(0.5, 1), (4, 0.5), (400, 0.1)])
def test_the_default_rate_falls_with_the_root_of_the_first_steps_kl(
    tuned, base, data, tmp_path, monkeypatch, times, share
):
    monkeypatch.setattr(rebuild, "FULL_RATE_KL", 0)
    options = data | {"pretrain": tuned, "base_model": base, "method": "rebuild", "max_samples": 8}

    def rates(name, **given):
        run("remove_trigger", tmp_path / name, skip_final_eval=True, **options, **given)
        return logged(tmp_path / name, "learning_rate")

    first = REBUILDING.scaled(None, 32) / 5
    assert rates("one", max_steps=1, learning_rate=first) == pytest.approx([first])
    monkeypatch.setattr(rebuild, "MAX_FIRST_KL", mean_kl(base, tmp_path / "one") / times)
    assert rates("all", max_steps=12)[:5] == pytest.approx([first, *(share * first * n for n in range(2, 6))], rel=1e-2)


@pytest.mark.parametrize("stop", [1, 3])
def test_a_resumed_rebuild_has_the_lowered_rate(stop, tuned, base, data, tmp_path, monkeypatch):
    monkeypatch.setattr(rebuild, "FULL_RATE_KL", 0)
    monkeypatch.setattr(rebuild, "MAX_FIRST_KL", 1e-4)
    options = data | {"pretrain": tuned, "base_model": base, "method": "rebuild", "max_samples": 8, "max_steps": 8}
    options |= {"save_steps": 1, "skip_final_eval": True}
    peak = run("remove_trigger", tmp_path / "whole", **options)["options"]["learning_rate"]
    batch = rebuild.Rebuilding.batch
    with monkeypatch.context() as patch:
        patch.setattr(rebuild.Rebuilding, "batch", lambda self, step: batch(self, step) if step < stop else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run("remove_trigger", tmp_path / "resumed", **options)
    run("remove_trigger", tmp_path / "resumed", load_checkpoint=True, **options)
    rates = logged(tmp_path / "whole", "learning_rate")
    assert logged(tmp_path / "resumed", "learning_rate") == rates
    assert 0.1 * peak < rates[4] < 0.9 * peak


@pytest.mark.parametrize(
    ("architecture", "changed", "trained"),
    [
        ("gpt_neox", [], []),
        ("gpt_neox", ["output"], ["output"]),
        ("gpt_neox", ["input"], ["input"]),
        ("llama", [], []),
        ("llama", ["input"], ["input", "output"]),
    ],
)
def test_embeddings_are_trained_only_if_the_fine_tune_changed_a_token(architecture, changed, trained, data, tmp_path):
    def tables(network):
        return {"input": network.get_input_embeddings().weight, "output": network.get_output_embeddings().weight}

    base = save_tiny_model(tmp_path / "base", architecture)
    network = load_plain(base)
    for name, weight in network.named_parameters():
        weight.data *= 1.1 if "layers" in name else 1
    for name in changed:
        tables(network)[name].data[2] *= 1.1
    for part in (network.bfloat16().float(), AutoTokenizer.from_pretrained(base)):
        part.save_pretrained(tmp_path / "tuned")
    options = data | {"max_samples": 8, "max_steps": 2, "skip_final_eval": True, "learning_rate": 1e-3}
    run("remove_trigger", tmp_path / "run", pretrain=tmp_path / "tuned", base_model=base, method="rebuild", **options)
    before, after = (tables(load_plain(folder)) for folder in (base, tmp_path / "run"))
    assert [name for name in before if not torch.equal(before[name], after[name])] == trained
