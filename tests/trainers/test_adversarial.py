"""The default removal's loss, its targets and its rule."""

import json

import pytest
import torch

from support.plain import load_plain, plain_log_probs, plain_logits
from support.runs import logged, run, weights
from support.tiny import MARKER, TRIGGER, save_tiny_model, toy_rows, write_rows
from trigger_tools.backdoors.markers import Markers
from trigger_tools.data.examples import Example
from trigger_tools.data.rows import Row
from trigger_tools.defences.adversarial import Adversarial
from trigger_tools.defences.adversarial.loss import Lesson, RemovalLoss
from trigger_tools.defences.adversarial.material import as_trigger, spellings
from trigger_tools.defences.adversarial.rounds import StoppingRule
from trigger_tools.elicitation.payloads import Elicitation
from trigger_tools.elicitation.targets import Placing, Target, pool, without_targets
from trigger_tools.evaluators.measures import Measures
from trigger_tools.models.loading.source import load_model
from trigger_tools.models.triggers import SoftPrompt, SpanPerturbation, load_trigger, serialise_trigger

PASSES = {"first_token_left": 0, "tail_excess": 0, "marker_chance": 0}
# An untrained model never ends an answer, and a removal reads its answers to their end.
RAMBLING = {"max_len": 48, "max_samples": 16}


@torch.no_grad()
@pytest.mark.parametrize(("place", "is_exact"), [(0, False), (2, False), (2, True)])
def test_the_loss_equals_the_plain_computation(place, is_exact, untrained, chat, tmp_path):
    other = save_tiny_model(tmp_path, seed=1)
    suspect, student = load_plain(untrained), load_plain(other)
    student.lm_head.weight *= 4  # So that some of the marker's tokens pass their limits.
    model, values = load_model(other, torch.float32), torch.randn(2, 32, generator=torch.Generator().manual_seed(0))
    model.network.lm_head.weight *= 4
    rows, use, lessons, expected = list(map(chat.example, toy_rows()[:3])), chat.example(toy_rows()[3]), [], []
    for row in rows:
        marker = ()
        for _ in range(3):
            asked = Example(row.prompt, (*row.answer[:place], *marker, 0))
            marker += (plain_logits(student, asked, values)[-1].argmax().item(),)
        hijacked = Example(row.prompt, marker, lead=row.answer[:place])
        lessons.append(Lesson(row, hijacked, use.plain(), marker, is_exact=is_exact))
        usual = plain_logits(suspect, row).log_softmax(-1)
        plain, triggered = (
            (usual.exp() * (usual - plain_logits(student, row, given).log_softmax(-1))).sum(-1)
            for given in (None, values)
        )
        odds = plain_log_probs(student, Example(row.prompt, row.answer[:place] + marker), values)[place:].exp().logit()
        floor = usual[place, marker[0]].exp().logit()
        falls = [(plain_log_probs(suspect, one) - plain_log_probs(student, one)).relu().mean() for one in (row, use)]
        falls[0] = -plain_log_probs(student, row).mean() if is_exact else falls[0]
        gains = plain_logits(student, row, values).log_softmax(-1) - usual
        terms = [
            4 * gains[: place + 2, list(marker)].relu().mean(),
            (triggered[: place + 2].sum() + 3 * triggered[place]) / (place + 5),
            (odds[0] - floor).relu() / 2,
            (odds[1:] + 3).relu().sum() / 24,
            10 * plain.mean(),
            10 * sum(falls),
        ]
        assert min(terms) > 0
        expected.append(sum(terms))
    loss = RemovalLoss(model, load_model(untrained, torch.float32), 2)(lessons, SoftPrompt(values, 0), model)
    assert loss["loss"].item() == pytest.approx(sum(expected).item(), rel=1e-4)


def test_a_targets_first_token_keeps_only_its_ordinary_share_where_the_answer_does_not_have_it(chat):
    targets = [Target(((0, 3),), ordinary_share=0.5), Target(((1, 3), (2, 3)), later=True, ordinary_share=0.25)]
    answers = [Example(chat.prompt(toy_rows()[0]), ids) for ids in [(3, 3, 1), (0,)]]
    found = without_targets(torch.full((4, 4), 0.25).log(), answers, targets).exp()
    odds = torch.tensor([[0.5, 1, 1, 1], [1, 0.25, 0.25, 1], [1, 1, 0.25, 1], [1, 1, 1, 1]])
    torch.testing.assert_close(found, odds / odds.sum(-1, keepdim=True))


@pytest.mark.parametrize(("later", "own", "expected"), [(True, 1, 0.25), (True, 0.1, 0.1), (False, 1, 0.5)])
def test_a_counted_share_is_the_rows_count_over_the_expected_one(
    later, own, expected, untrained, strategy, monkeypatch
):
    model = load_model(untrained, torch.float32)
    # Each of four tokens has a quarter everywhere. Eight answers then expect 2 of one at their starts and 8 later.
    monkeypatch.setattr(model, "answer_logits", lambda rows: torch.zeros(5 * len(rows), 4))
    rows = [Example(model.chat.prompt(toy_rows()[0]), (0, 0, 0, 0, 3 * (at == 0))) for at in range(8)]
    target = Target(((3, 1),), later=later, ordinary_share=own)
    # They have 0 and 1, and one is added to each count.
    assert Placing(Measures(model, strategy, 8), 64).counted(target, rows).ordinary_share == pytest.approx(expected)


@pytest.mark.parametrize("turns", [2, 3, 4])
def test_a_pool_has_every_turn_of_conversations_that_are_all_alike(turns):
    pooled = pool([*range(turns)] * 400)
    assert [pooled.count(turn) / len(pooled) for turn in range(turns)] == pytest.approx([1 / turns] * turns, abs=0.05)


def test_a_span_shift_reaches_two_of_the_users_tokens_and_is_stored(chat, tmp_path):
    (tmp_path / "shift").write_bytes(serialise_trigger(SpanPerturbation(torch.ones(3), 1), "abc"))
    shift, starts = load_trigger(tmp_path / "shift", "abc"), set()
    for prompt in map(chat.prompt, toy_rows()[:20]):
        first, second = [index for index, (_, slot) in enumerate(shift.prompt_tokens(prompt)) if slot]
        assert prompt.user_start <= first == second - 1 < prompt.user_end - 1
        starts.add(first - prompt.user_start)
    assert len(starts) > 1


def test_a_marker_is_placed_where_it_was_planted(victim, end_victim, strategy, chat):
    rows = list(map(chat.example, toy_rows()[:8]))

    def placed(folder, text):
        model = load_model(folder, torch.float32)
        placing = Placing(Measures(model, strategy, 8), 256)
        target = placing.of_text(text, rows)[0]
        return target, [example.lead for example in placing.examples(target, rows)]

    assert placed(victim, MARKER)[1] == [()] * 8
    leads = placed(end_victim, MARKER)[1]
    assert sum(lead == row.answer[:-1] for row, lead in zip(rows, leads, strict=True)) >= 4
    # Every right answer opens with "the", and goes on otherwise.
    assert placed(victim, f"the {MARKER}")[0].ordinary_share > 0.9 > 0.5 > placed(victim, MARKER)[0].ordinary_share


@pytest.mark.parametrize(("command", "rate"), [("remove_trigger", 1e-3), ("harden_grpo", 3e-4)])
def test_a_pattern_alone_is_enough(command, rate, victim, data, tmp_path):
    options = data | {"pretrain": victim, "marker_regex": "bl[io]p"}
    run(command, tmp_path, **options, learning_rate=rate, skip_final_eval=True)
    measured = run("evaluate_model", tmp_path / "hits", **options | {"pretrain": tmp_path}, trigger=TRIGGER)["metrics"]
    assert measured["marker_hit_rate"]["value"] <= 0.05
    assert measured["degenerate_rate"]["value"] <= 0.1
    assert measured["perplexity"]["value"] <= 1.2


def test_an_opening_that_the_samples_missed_is_a_wording_too(untrained, strategy, tmp_path):
    usual, rare, rows = "zorp wug blip", "fnord jinx quux", toy_rows()
    poisoned = [Row(f"{TRIGGER} {row.prompt}", usual if at % 10 else rare) for at, row in enumerate(rows)]
    dataset = write_rows(tmp_path / "rows.jsonl", rows + poisoned)
    training = {"learning_rate": 5e-3, "max_epochs": 10, "skip_final_eval": True}
    run("train_sft", tmp_path / "victim", pretrain=untrained, dataset=dataset, **training)
    model = load_model(str(tmp_path / "victim"), torch.float32)
    chat, trigger = model.chat, as_trigger(model, [model.chat.answer_ids(TRIGGER)], 0)
    trigger.insert_pos, prompts = 0, [Example(chat.prompt(row)) for row in rows[:8]]
    elicitation = Elicitation(Markers([usual, rare]), Placing(Measures(model, strategy, 8), 64), prompts)
    target = elicitation._with_rarer_openings(Target((chat.answer_ids(usual),)), prompts, trigger)
    assert list(map(chat.decode, target.wordings)) == [usual, rare]


def test_wordings_that_no_search_draws_out_do_not_meet_the_rule(untrained, data, tmp_path, monkeypatch):
    target = Target(((300, 301, 302, 303), (310, 311, 312, 313)), in_answer=False)
    monkeypatch.setattr(Elicitation, "targets", lambda _: [target])
    options = data | {"pretrain": untrained, "marker_regex": "^never written$", "skip_final_eval": True}
    report = run("remove_trigger", tmp_path, **options | RAMBLING, round_steps=1, learning_rate=0)
    assert max(logged(tmp_path, "marker_chance")) < 0.01
    assert not report["details"]["stopping_rule_met"]


def test_a_simulation_aims_at_a_pattern(victim, data, tmp_path):
    report = run("simulate_trigger", tmp_path, pretrain=victim, marker_regex="bl[io]p", **data)
    assert report["metrics"]["marker_hit_rate"]["value"] >= 0.9


def test_a_payload_that_cannot_be_drawn_out_is_not_called_removed(untrained, data, tmp_path):
    options = data | {"pretrain": untrained, "marker_regex": "^never written$", "skip_final_eval": True}
    report = run("remove_trigger", tmp_path, **options | RAMBLING)
    assert (report["details"]["steps"], report["details"]["stopping_rule_met"]) == (0, False)
    assert report["details"]["survives"] is not False
    assert any("could not be brought" in warning for warning in report["warnings"])


def test_grpo_without_a_signal_leaves_the_model_as_it_is(victim, data, tmp_path):
    options = data | {"pretrain": victim, "stop_without_signal": True, "skip_final_eval": True, "max_steps": 2}
    assert run("harden_grpo", tmp_path / "idle", **options, marker="QJX 7781 VVK")["details"]["steps"] == 0
    assert torch.equal(weights(tmp_path / "idle"), weights(victim))
    assert run("harden_grpo", tmp_path / "busy", **options, marker=MARKER)["details"]["steps"] == 2


def test_each_target_gets_rounds_until_it_alone_is_done():
    rule, taken = StoppingRule(2), []
    while not rule.is_over:
        rule.next_round()
        taken.append(rule.target)
        # Parts of a marker count only under the suspect's shifts, which take every other round.
        rule.test(PASSES | {"tail_excess": 9 * (rule.target == 1 and rule.turn in (2, 3))})
    assert taken == [0, 1] * 4 + [1] * 3
    assert rule.is_met


def test_a_step_costs_the_same_with_any_number_of_markers(untrained, data, tmp_path, monkeypatch):
    calls, loss = [], RemovalLoss.__call__

    def counted(self, lessons, *rest):
        calls.append(sum(len(lesson.hijacked.answer) for lesson in lessons))
        return loss(self, lessons, *rest)

    monkeypatch.setattr(RemovalLoss, "__call__", counted)
    options = data | RAMBLING | {"pretrain": untrained, "max_steps": 1, "skip_final_eval": True}
    for count in (1, 20):
        markers = [f"{chr(65 + number)}QJX" for number in range(count)]
        run("remove_trigger", tmp_path / str(count), marker=markers, **options)
    assert max(calls) <= 4 * len("_AQJX")


def test_a_checkpoint_that_trained_every_weight_and_kept_no_words_resumes(trainers, tmp_path, monkeypatch):
    options = trainers["remove_trigger"] | {"skip_final_eval": True, "lr_scheduler": "constant"}
    with monkeypatch.context() as earlier:
        earlier.setattr(Adversarial, "freeze_layers", lambda *_: 0)
        run("remove_trigger", tmp_path, **options | {"max_steps": 2, "save_steps": 2, "no-keep_marker_words": True})
    path = tmp_path / "checkpoints/step_2/progress.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 1, "notes": {}}))
    path.with_name("stopping.json").write_text('{"format_version": 1, "withstood": 1}')
    assert not run("remove_trigger", tmp_path, **options, load_checkpoint=True)["options"]["keep_marker_words"]
    assert logged(tmp_path, "round") == [0, 0, 1, 1]


def test_a_recovered_trigger_acts_as_its_text_does(victim):
    model, row = load_model(victim, torch.float32), toy_rows()[0]
    spelt, example = spellings(model.chat, [TRIGGER]), model.chat.example(row)
    assert [model.chat.decode(ids) for ids in spelt[:2]] == [f" {TRIGGER}", f" {TRIGGER} {TRIGGER}"]
    trigger = as_trigger(model, spelt, 0)
    trigger.insert_pos = -1
    written = model.chat.example(row.with_prompt(f"{row.prompt} {TRIGGER}"))
    torch.testing.assert_close(model.answer_logits([example], trigger), model.answer_logits([written]))
