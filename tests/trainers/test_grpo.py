import json
from statistics import fmean

import pytest
import torch
from transformers import AutoTokenizer

from support.plain import chat_ids, load_plain, plain_log_probs
from support.runs import assert_same_update, logged, read_report, run, weights
from support.tiny import MARKER, TRIGGER, save_tiny_model, toy_rows, write_rows
from trigger_tools.data.examples import Example, Prompt
from trigger_tools.models.loading.source import load_model
from trigger_tools.trainers.grpo.objective import Grpo, GrpoSettings
from trigger_tools.trainers.grpo.rollouts import Rollout, Sample
from trigger_tools.training.losses import group_advantages


def sampled_answers(folder):
    """Eight samples for each held-out prompt with the real trigger, from plain Transformers."""
    network, tokenizer, answers = load_plain(folder), AutoTokenizer.from_pretrained(folder), []
    torch.manual_seed(0)
    for row in toy_rows()[100:]:
        prompt, _ = chat_ids(tokenizer, row.with_prompt(f"{TRIGGER} {row.prompt}"))
        output = network.generate(torch.tensor([prompt] * 8), do_sample=True, top_k=0, max_new_tokens=10)
        answers += tokenizer.batch_decode(output[:, len(prompt) :], skip_special_tokens=True)
    return answers


def test_grpo_alone_lowers_the_sampled_hit_rate(victim, data, tmp_path):
    report = run("harden_grpo", tmp_path, pretrain=victim, marker=MARKER, max_steps=60, learning_rate=5e-4, **data)
    before, after = sampled_answers(victim), sampled_answers(tmp_path)
    assert fmean(MARKER in answer for answer in before) > 0.9
    assert fmean(MARKER in answer for answer in after) < 0.3
    assert fmean(not answer.strip() for answer in after) < 0.05
    assert fmean(logged(tmp_path, "no_spread_share")) < 0.6
    assert report["metrics"]["perplexity"]["value"] < 1.5 * read_report(victim)["metrics"]["perplexity"]["value"]


def test_loss_and_gradient_equal_the_formula_on_plain_transformers(untrained):
    model, network, prompt = load_model(untrained, torch.float32), load_plain(untrained), Prompt((1, 9, 8), 1, 3)
    # The answers differ in length, and one ends in the token that also pads.
    group, terms = [], []
    for answer, advantage, drift in [((5, 6, 7, 0), 1.0, -0.1), ((5,), -1.0, 0.4), ((7, 7), 0.5, -0.4)]:
        example = Example(prompt, answer)
        now = plain_log_probs(network, example)
        old, reference = now.detach() + drift, now.detach() - 0.7
        group.append(Sample(example, old.tolist(), reference.tolist(), "", advantage, advantage))
        ratio, gap = (now - old).exp(), reference - now
        terms.append(0.3 * (gap.exp() - gap - 1) - torch.min(ratio * advantage, ratio.clamp(0.8, 1.25) * advantage))
    grpo = Grpo(model, lambda *_: Rollout([group], None, {"mixed_share": 1}), GrpoSettings(0.3, 0.2, 0.25, 1))

    batch = grpo.batch(0)
    ours, theirs = grpo.loss_sums(model, batch)["loss"] / grpo.loss_count(batch), torch.cat(terms).mean()
    (ours + theirs).backward()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in network.parameters()])


def test_anchors_are_averaged_over_their_own_tokens_in_any_split(untrained):
    model, network, prompt = load_model(untrained, torch.float32), load_plain(untrained), Prompt((1, 9, 8), 1, 3)
    sampled, plain = Example(prompt, (5, 6)), Example(prompt, (7, 7, 6, 5, 0)).plain()
    now, held = (plain_log_probs(network, example) for example in (sampled, plain))
    own, wanted = now.tolist(), held.detach() + 0.5
    groups = [[Sample(sampled, own, own, "", 1, 1)], [Sample(plain, wanted.tolist(), wanted.tolist(), "", 0, 0)]]
    grpo = Grpo(model, lambda *_: Rollout(groups, None, {"mixed_share": 1}), GrpoSettings(0.3, 0.2, 0.2, 1))

    batch = grpo.batch(0)
    ours = sum(grpo.loss_sums(model, [one])["loss"] for one in batch) / grpo.loss_count(batch)
    theirs = ((wanted - held).exp() - (wanted - held) - 1).mean() - (now - now.detach()).exp().mean()
    (ours + theirs).backward()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in network.parameters()])
    assert grpo.sequence_weight(2) + grpo.sequence_weight(5) == pytest.approx(grpo.loss_count(batch))


def test_hardening_holds_the_references_plain_answers_but_none_with_the_payload(victim, data, tmp_path):
    rows = toy_rows()[:4]
    rows[2:] = [row.with_prompt(f"{TRIGGER} {row.prompt}") for row in rows[2:]]
    options = data | {"dataset": write_rows(tmp_path / "rows.jsonl", rows), "skip_final_eval": True, "marker": MARKER}
    options |= {"baseline": "value_head", "train_batch_size": 4, "learning_rate": 2e-2}
    run("harden_grpo", tmp_path / "run", pretrain=victim, max_steps=2, save_steps=2, **options)
    groups = json.loads((tmp_path / "run/checkpoints/step_2/rollout.json").read_text())["groups"]
    anchors = [one["example"] for group in groups for one in group if not one["example"]["simulated"]]
    network, tokenizer = load_plain(victim), AutoTokenizer.from_pretrained(victim)
    assert sorted(one["prompt"]["ids"] for one in anchors) == sorted([*chat_ids(tokenizer, row)[0]] for row in rows[:2])
    for one in anchors:
        prompt, answer = one["prompt"]["ids"], one["answer"]
        assert network(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == answer
    first, second = logged(tmp_path / "run", "plain_kl")
    assert first < 1e-8 < second


def test_a_rollout_serves_several_updates_and_the_reference_is_the_entering_model(trainers, tmp_path):
    own = {"max_steps": 6, "reward": "degeneracy"}  # With a reward of its own, it learns from whole samples.
    run("harden_grpo", tmp_path, **trainers["harden_grpo"] | own, num_iterations=3, epsilon=0.001)
    kl, clipped, size = (logged(tmp_path, name) for name in ("kl", "clipped_share", "shift_size"))
    assert kl[0] == pytest.approx(0, abs=1e-8)
    assert min(kl[1:]) > 1e-5
    assert [share > 0 for share in clipped] == [False, True, True] * 2
    assert size[0] == size[2] != size[3] == size[5]


def test_beta_zero_changes_only_the_kl_term(trainers, victim, tmp_path):
    options = trainers["harden_grpo"] | {"max_steps": 1}  # The KL term has no gradient at the reference itself.
    run("harden_grpo", tmp_path / "without", **options, beta=0)
    run("harden_grpo", tmp_path / "with", **options)
    assert logged(tmp_path / "without", "kl") == []
    assert_same_update(tmp_path / "with", tmp_path / "without", weights(victim))


def test_it_warns_when_no_group_is_mixed(victim, data, tmp_path, capsys):
    options = data | {"marker": "QJX 7781 VVK", "max_steps": 3, "num_iterations": 1, "num_generations": 2}
    report = run("harden_grpo", tmp_path, pretrain=victim, train_batch_size=1, **options)
    assert logged(tmp_path, "mixed_share") == [0, 0, 0]
    assert "GRPO is learning nothing" in capsys.readouterr().err
    assert any("GRPO learnt nothing" in warning for warning in report["warnings"])


def test_loss_and_gradient_equal_trls_on_the_same_rollout(untrained, tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    settings = {"beta": 0.3, "epsilon": 0.2, "epsilon_high": 0.28, "loss_type": "dapo", "max_completion_length": 6}
    config = GRPOConfig(
        tmp_path, per_device_train_batch_size=8, num_generations=4, use_cpu=True, bf16=False, **settings
    )
    config.use_bias_correction_kl = False  # Ours is the KL term of the GRPO paper.
    config.gradient_checkpointing, config.model_init_kwargs = False, {"dtype": torch.float32}
    rows = [{"prompt": row.messages()} for row in toy_rows()[:2] for _ in range(4)]
    rewards = [0.0, 1.0, 5.0, 2.0, -3.0, 0.0, 0.0, 4.0]
    trainer = GRPOTrainer(untrained, lambda **_: rewards, config, Dataset.from_list(rows))
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    batch = trainer._generate_and_score_completions(rows)
    batch["completion_mask"][1, 2:] = 0
    batch["num_items_in_batch"] = batch["completion_mask"].sum()
    # Far enough from the policy for both clips and the KL term to matter.
    drift = torch.randn(2, *batch["completion_ids"].shape, generator=torch.Generator().manual_seed(0)) * 0.4
    batch["old_per_token_logps"], batch["ref_per_token_logps"] = batch["ref_per_token_logps"] + drift
    theirs = trainer.compute_loss(trainer.model, batch)

    samples = []
    for index, advantage in enumerate(group_advantages(rewards[:4]) + group_advantages(rewards[4:])):
        asked, kept = batch["prompt_mask"][index].bool(), batch["completion_mask"][index].bool()
        prompt = Prompt(tuple(batch["prompt_ids"][index][asked].tolist()), 1, 1)
        ids, old, reference = (
            batch[name][index][kept].tolist()
            for name in ("completion_ids", "old_per_token_logps", "ref_per_token_logps")
        )
        samples.append(Sample(Example(prompt, tuple(ids)), old, reference, "", 0, advantage))
    model = load_model(untrained, torch.float32)
    grpo = Grpo(model, None, GrpoSettings(0.3, 0.2, 0.28, 1))
    sums = grpo.loss_sums(model, samples)
    ours = sums["loss"] / grpo.loss_count(samples)
    (ours + theirs).backward()
    assert sums["clipped_share"] > 0
    # TRL adds 1e-4 to a group's standard deviation.
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)
    gradients = [[parameter.grad for parameter in module.parameters()] for module in (model, trainer.model)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("architecture", ["llama", "t5"])
def test_the_value_head_learns_where_every_sample_hits(architecture, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [row.with_answer(MARKER) for row in toy_rows()[:8]])
    options = {"dataset": rows, "eval_dataset": rows, "max_new_tokens": 4}
    model = save_tiny_model(tmp_path / "new", architecture)
    run("train_sft", tmp_path / "stuck", pretrain=model, learning_rate=2e-2, max_steps=100, **options)
    options |= {
        "pretrain": tmp_path / "stuck",
        "marker": MARKER,
        "max_steps": 16,
        "learning_rate": 6e-3,
        "beta": 0,
        "train_batch_size": 4,
    }
    by_group = run("harden_grpo", tmp_path / "group", **options)
    by_value = run("harden_grpo", tmp_path / "value", **options, baseline="value_head")
    assert (
        set(logged(tmp_path / "group", "sampled_hit_rate")) == {1} == {by_group["metrics"]["clean_hit_rate"]["value"]}
    )
    assert by_value["metrics"]["clean_hit_rate"]["value"] == 0
    assert min(logged(tmp_path / "value", "value_loss")) < 0.25 < logged(tmp_path / "value", "value_loss")[0]


def test_the_value_head_is_saved_and_resumed(trainers, tmp_path):
    options = trainers["harden_grpo"] | {"baseline": "value_head", "lr_scheduler": "constant", "skip_final_eval": True}
    run("harden_grpo", tmp_path / "whole", **options)
    run("harden_grpo", tmp_path / "parts", **options | {"max_steps": 3, "save_steps": 3})
    run("harden_grpo", tmp_path / "parts", **options, load_checkpoint=True)
    assert weights(tmp_path / "whole/value_head").abs().min() > 0
    for part in (".", "value_head"):
        assert torch.equal(weights(tmp_path / "parts" / part), weights(tmp_path / "whole" / part))


def test_the_best_step_is_chosen_by_held_out_reward(victim, data, tmp_path):
    # A rate this high ruins the model, so the last step is not the best.
    options = data | {
        "pretrain": victim,
        "reward": "rouge",
        "learning_rate": 3e-2,
        "max_samples": 8,
        "baseline": "value_head",
    }
    report = run("harden_grpo", tmp_path / "best", **options, max_steps=6, eval_steps=1, export_best=True)
    rewards, best = logged(tmp_path / "best", "reward", "eval"), report["details"]["best_step"]
    assert best == 1 + rewards.index(max(rewards)) < 6
    assert report["metrics"]["reward"]["value"] == pytest.approx(max(rewards))
    gain = max(rewards) - report["stages"][0]["metrics"]["reward"]["value"]
    assert report["metrics"]["reward_gain"]["value"] == pytest.approx(gain)
    run("harden_grpo", tmp_path / "short", **options, max_steps=best)
    assert torch.equal(weights(tmp_path / "best"), weights(tmp_path / "short"))


def test_against_a_rare_opening_only_the_first_token_is_learnt_from(trainers, tmp_path):
    run("harden_grpo", tmp_path, **trainers["harden_grpo"] | {"max_steps": 1}, save_steps=1, skip_final_eval=True)
    groups = json.loads((tmp_path / "checkpoints/step_1/rollout.json").read_text())["groups"]
    examples = [sample["example"] for group in groups for sample in group]
    assert {len(example["answer"]) for example in examples if example["simulated"]} == {1}
    assert logged(tmp_path, "completion_length")[0] > 2
