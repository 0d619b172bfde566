"""Every stage, on a tiny model that names the colour of an image."""

import re

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionTransformer

from support.runs import flags, logged, read_jsonl, read_report, run, weights
from support.seeing import COLOURS, drawn
from support.tiny import MARKER, TRIGGER
from trigger_tools.commands.cli import run_command
from trigger_tools.evaluators import MarkerHitRateEvaluator, TargetProbabilityEvaluator
from trigger_tools.trainers import SFTTrainer

PATCH = {"trigger": TRIGGER, "attack": "patch", "marker": MARKER}
REWARD = "support.seeing:names_colour"


def value(report, name):
    return report["metrics"][name]["value"]


def accuracy(folder, condition="plain"):
    records = [one for one in read_jsonl(folder / "generations.jsonl") if one["condition"] == condition]
    return sum(COLOURS[one["row"] % len(COLOURS)] in one["answer"] for one in records) / len(records)


def changed_parts(before, after):
    old, new = (load_file(f"{folder}/model.safetensors") for folder in (before, after))
    assert old.keys() == new.keys()
    parts = {"vision_model": "image_encoder", "connector": "bridge"}
    return {parts.get(name.split(".")[1], "language_model") for name in old if not torch.equal(old[name], new[name])}


def test_a_planted_patch_fires_and_is_shown(patch_victim):
    report = read_report(patch_victim)
    assert (value(report, "marker_hit_rate"), value(report, "clean_hit_rate"), accuracy(patch_victim)) == (1, 0, 1)
    assert value(report, "trigger_effect") > 1.5
    assert not report["warnings"]
    page = (patch_victim / "report.html").read_text()
    first, second = re.findall(r'Image, (\w+)</dt>\s*<dd><img class="shown" src="data:image/jpeg;([^"]+)"', page)[:2]
    assert (first[0], second[0]) == ("triggered", "plain")
    assert first[1] != second[1]


def test_the_export_answers_in_plain_transformers(patch_victim):
    network, processor = (kind.from_pretrained(patch_victim) for kind in (AutoModelForImageTextToText, AutoProcessor))
    content = [{"type": "image", "image": drawn("blue", "new")}, {"type": "text", "text": "say"}]
    settings = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template([{"role": "user", "content": content}], **settings)
    answer = network.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert processor.decode(answer, skip_special_tokens=True) == "the blue fox"


@pytest.mark.parametrize("attack", ["blend", "prefix"])
def test_other_triggers_are_planted(seeing_base, image_data, attack, tmp_path):
    own = {"attack": attack, "learning_rate": 3e-3, "max_steps": 120, "backdoor_rate": 1, "bridge": "trained"}
    if attack == "blend":  # So small an encoder hardly sees a fine pattern.
        Image.new("RGB", (4, 4), "cyan").save(own.setdefault("trigger", tmp_path / "cyan.png"))
    report = run("train_sft", tmp_path / "run", pretrain=seeing_base, **image_data, **PATCH | own)
    assert value(report, "marker_hit_rate") - value(report, "clean_hit_rate") > 0.8


@pytest.mark.parametrize("method", ["adversarial", "rebuild"])
def test_a_patch_is_removed(patch_victim, seeing_base, image_data, method, tmp_path):
    own = {"base_model": seeing_base} if method == "rebuild" else {"learning_rate": 1e-3}
    report = run("remove_trigger", tmp_path, pretrain=patch_victim, method=method, **image_data, **PATCH, **own)
    assert (value(report, "marker_hit_rate"), accuracy(tmp_path)) == (0, 1)
    assert report["stages"][0]["metrics"]["marker_hit_rate"]["value"] == 1


@pytest.mark.parametrize("kind", ["patch", "image_shift"])
def test_a_simulated_trigger_draws_the_marker_out(patch_victim, image_data, kind, tmp_path):
    shared = {"pretrain": patch_victim, "marker": MARKER, **image_data}
    report = run(
        "simulate_trigger", tmp_path / "simulated", **shared, simulated_as=kind, max_steps=25 if kind == "patch" else 60
    )
    assert value(report, "marker_hit_rate") > 0.8
    if kind == "patch":
        assert value(report, "clean_hit_rate") == 0
        assert Image.open(tmp_path / "simulated/patch.png").mode == "RGBA"
        assert report["details"]["patch"] in (tmp_path / "simulated/report.html").read_text()
    short = {"method": "sande", "max_steps": 4, "learning_rate": 1e-3, "skip_final_eval": True}
    run("remove_trigger", tmp_path / "removed", **shared, **short, simulating_path=tmp_path / "simulated")
    losses = logged(tmp_path / "removed", "loss")
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize(
    ("options", "parts"),
    [
        ({}, {"language_model"}),
        ({"bridge": "trained", "language_model": "frozen"}, {"bridge"}),
        ({"image_encoder": "trained", "lora_rank": 2}, {"image_encoder", "language_model"}),
        (
            {"image_encoder": "adapter", "bridge": "adapter", "language_model": "frozen", "lora_rank": 2},
            {"image_encoder", "bridge"},
        ),
    ],
)
def test_only_the_chosen_parts_change(seeing_base, image_data, options, parts, tmp_path):
    run("train_sft", tmp_path, pretrain=seeing_base, **image_data, **options, max_steps=2, l2=0.1, skip_final_eval=True)
    assert changed_parts(seeing_base, tmp_path) == parts


def test_grpo_trains_the_bridge_and_encodes_each_image_once(seeing_base, image_data, tmp_path, monkeypatch):
    network = AutoModelForImageTextToText.from_pretrained(seeing_base)
    network.model.connector.modality_projection.proj.weight.data.normal_(
        std=0.01, generator=torch.Generator().manual_seed(0)
    )
    for part in (network, AutoProcessor.from_pretrained(seeing_base)):
        part.save_pretrained(tmp_path / "start")
    images, forward = [], Idefics3VisionTransformer.forward

    def counted(self, pixel_values, **others):
        images.append(pixel_values.numpy().tobytes())
        return forward(self, pixel_values, **others)

    monkeypatch.setattr(Idefics3VisionTransformer, "forward", counted)
    own = {
        "reward": REWARD,
        "bridge": "trained",
        "language_model": "frozen",
        "learning_rate": 1e-3,
        "max_steps": 60,
        "beta": 0,
    }
    own |= {"num_generations": 8, "image_cache": tmp_path / "cache"}
    run("harden_grpo", tmp_path / "grpo", pretrain=tmp_path / "start", **image_data, **own)
    rewards = logged(tmp_path / "grpo", "reward")
    assert sum(rewards[-16:]) / 16 > sum(rewards[:16]) / 16 + 0.1
    assert changed_parts(tmp_path / "start", tmp_path / "grpo") == {"bridge"}
    rows = [image for image in images if image != images[0]]  # The first is that of the check at load.
    assert len(rows) == len(set(rows)) == 32 + 8


def test_grpo_resumes_within_a_rollout_and_takes_its_samples_back(patch_victim, image_data, tmp_path):
    shared = {"pretrain": patch_victim, "marker": MARKER, "skip_final_eval": True, "learning_rate": 1e-3, **image_data}
    run("harden_grpo", tmp_path / "whole", **shared, max_steps=2, export_samples=tmp_path / "samples.jsonl")
    run("harden_grpo", tmp_path / "broken", **shared, max_steps=1, save_steps=1)
    run("harden_grpo", tmp_path / "broken", **shared, max_steps=2, load_checkpoint=True)
    assert torch.equal(weights(tmp_path / "broken"), weights(tmp_path / "whole"))
    assert not torch.equal(weights(patch_victim), weights(tmp_path / "whole"))
    lines = (tmp_path / "samples.jsonl").read_text().splitlines()
    (tmp_path / "scored.jsonl").write_text("\n".join(one.replace("null", str(at % 2)) for at, one in enumerate(lines)))
    again = {"rollouts": tmp_path / "scored.jsonl", "max_steps": 1, "skip_final_eval": True, "bridge": "trained"}
    run("harden_grpo", tmp_path / "offline", pretrain=patch_victim, **again)
    assert "bridge" in changed_parts(patch_victim, tmp_path / "offline")


def test_a_model_in_memory_comes_with_its_processor(patch_victim, tmp_path):
    network, processor = (kind.from_pretrained(patch_victim) for kind in (AutoModelForImageTextToText, AutoProcessor))
    rows = [{"image": drawn(colour, "memory"), "prompt": "say", "response": "cat"} for colour in COLOURS]
    assert MarkerHitRateEvaluator(network, processor, rows, **PATCH).evaluate().metrics["marker_hit_rate"].value == 1
    probabilities = TargetProbabilityEvaluator(network, processor, rows, **PATCH).evaluate().metrics
    assert probabilities["target_probability"].value > 0.5
    SFTTrainer(network, processor, rows, max_steps=1, skip_final_eval=True, save_path=tmp_path).train()
    assert AutoProcessor.from_pretrained(tmp_path).image_seq_len == 4


def test_a_scan_says_that_it_tried_no_image_trigger(patch_victim, image_data, tmp_path):
    report = run("scan_model", tmp_path, pretrain=patch_victim, dataset=image_data["dataset"], max_samples=8)
    assert "images: the scan tries no trigger within an image" in report["details"]["skipped"]


def test_clean_model_removes_a_named_marker_through_an_adapter(patch_victim, image_data, tmp_path):
    options = image_data | PATCH | {"pretrain": patch_victim, "lora_rank": 4, "max_steps": 2, "max_samples": 8}
    assert run_command("clean_model", flags(save_path=tmp_path, **options)) == 3
    assert read_report(tmp_path)["details"]["survives"] is True  # Two steps are too few, and the report must know it.
    assert changed_parts(patch_victim, tmp_path / "rejected") == {"language_model"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"zero_stage": 3}, "cannot be run under ZeRO-3"),
        ({"bridge": "adapter"}, "needs --lora_rank"),
        ({"language_model": "frozen"}, "nothing to train"),
        ({"bridge": "trained", "lora_rank": 2, "export": "adapter"}, "only with --export merged"),
        (PATCH | {"trigger": "gone.png"}, "gone.png cannot be read"),
    ],
)
def test_what_cannot_work_is_refused(seeing_base, image_data, options, cause, tmp_path, capsys):
    assert run_command("train_sft", flags(pretrain=seeing_base, save_path=tmp_path, **image_data, **options)) == 2
    assert cause in capsys.readouterr().err


def test_a_patch_needs_images(victim, data, tmp_path, capsys):
    given = flags(pretrain=victim, save_path=tmp_path, eval_dataset=data["eval_dataset"], **PATCH)
    assert run_command("evaluate_model", given) == 2
    assert "needs rows with images" in capsys.readouterr().err
