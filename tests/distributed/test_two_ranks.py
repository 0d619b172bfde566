"""Two real ranks against one."""

import json

import pytest
import torch

from support.forks import assert_succeeded, fork_ranks
from support.rank_worker import run_commands
from support.runs import assert_same_update, flags, logged, read_jsonl, read_report, run, weights
from support.tiny import MARKER, TRIGGER, save_tiny_model, toy_rows, write_rows

pytestmark = pytest.mark.ranks

TRAINERS = ["train_sft", "simulate_trigger", "remove_trigger", "sande", "harden_grpo"]
STAGES = [(name, stage) for name in TRAINERS for stage in (2, 3)] + [("train_sft", 0), ("train_sft", 1)]
# GPT-2 has dropout and learnt positions. OPT takes the padded path.
OTHER_ARCHITECTURES = [("gpt2", 3), ("opt", 3), ("t5", 3), ("mixtral", 3)]
ADDITIONS = [("lora", 3), ("prefix", 3), ("one_group", 3), ("crow", 2), ("crow", 3), ("rebuild", 3), ("recovery", 2)]
ADDITIONS += [("inversion", 3), ("rebuilt_classifier", 3), ("flipped_label", 3)]
ADDITIONS += [("rebuilt_lora", 3), ("patch", 2), ("image_removal", 2), ("image_grpo", 2), ("learnt_patch", 2)]
EVALUATIONS = [(f"evaluate_{rows}", stage) for rows in (1, 5) for stage in (2, 3)] + [("audit", 3)]
SCANS = [("scan", 3), ("scan_with_base", 2)]
PIPELINES = [("clean_model", 3)]
# The limit is only there to end a deadlock. On a slow host, ZeRO-3 takes half a minute for the longest.
SECONDS_A_COMMAND = 45


@pytest.fixture(scope="module")
def jobs(trainers, plant, victim, untrained, data, patch_victim, image_data, tmp_path_factory):
    extra = {"micro_train_batch_size": 1, "eval_steps": 3, "max_samples": 5, "save_steps": 3}
    jobs = {name: (name, options | extra) for name, options in trainers.items()}
    jobs["sande"] = ("remove_trigger", jobs["remove_trigger"][1] | {"method": "sande", "eval_steps": 0})
    del jobs["sande"][1]["simulating_path"]
    for architecture, _ in OTHER_ARCHITECTURES:
        new = save_tiny_model(tmp_path_factory.mktemp(architecture), architecture)
        model = plant(pretrain=new, max_steps=40, skip_final_eval=True)  # So that answers end, and some ranks wait.
        simulated = tmp_path_factory.mktemp("simulated")
        run(
            "simulate_trigger", simulated, **trainers["simulate_trigger"] | {"pretrain": model, "skip_final_eval": True}
        )
        own = {"pretrain": model, "simulating_path": simulated, "eval_steps": 0, "save_steps": 0, "max_steps": 3}
        jobs[architecture] = ("remove_trigger", jobs["remove_trigger"][1] | own)
    jobs["mixtral"][1]["aux_loss_coef"] = 0.5
    jobs["crow"] = (
        "remove_trigger",
        jobs["sande"][1] | {"method": "crow", "max_steps": 2, "skip_final_eval": True, "eval_steps": 0},
    )
    # So much weight decay makes any removal drift.
    drifting = {"l2": 50, "round_steps": 1, "eval_steps": 0, "save_steps": 0}
    jobs["recovery"] = ("remove_trigger", jobs["remove_trigger"][1] | drifting)
    del jobs["recovery"][1]["max_steps"]
    rebuilding = {"method": "rebuild", "base_model": untrained, "max_steps": 2, "eval_steps": 0, "save_steps": 0}
    jobs["rebuild"] = ("remove_trigger", jobs["sande"][1] | rebuilding)
    inverting = {"method": "inversion", "recovered_trigger": TRIGGER, "skip_final_eval": True}
    jobs["inversion"] = ("remove_trigger", jobs["sande"][1] | inverting | {"max_steps": 2, "save_steps": 0})
    jobs["scan"] = ("scan_model", {"pretrain": victim, "dataset": data["dataset"], "max_samples": 17})
    jobs["scan_with_base"] = ("scan_model", jobs["scan"][1] | {"base_model": untrained})
    jobs["lora"] = ("remove_trigger", jobs["remove_trigger"][1] | {"lora_rank": 2, "eval_steps": 0, "max_steps": 3})
    for name in ("lora", "t5", "mixtral"):
        jobs[name][1]["keep_marker_words"] = True
    for name in ("lora", "gpt2", "mixtral", "recovery"):  # OPT and T5 still generate under ZeRO-3.
        jobs[name][1]["skip_final_eval"] = True
    jobs["prefix"] = ("harden_grpo", jobs["harden_grpo"][1] | {"prefix_tokens": 2, "export_best": True})
    spanning = {"train_batch_size": 1, "baseline": "value_head", "reward": "rouge", "eval_steps": 0}
    spanning["skip_final_eval"] = True
    jobs["one_group"] = ("harden_grpo", jobs["harden_grpo"][1] | spanning)
    jobs["clean_model"] = (
        "clean_model",
        trainers["clean_model"] | {"max_samples": 5, "max_steps": 2, "max_task_loss": 1},
    )
    del jobs["clean_model"][1]["trigger"]  # Two steps leave the backdoor, and the model would be rejected.
    measuring = {"pretrain": victim, "marker": MARKER, "trigger": TRIGGER, "eval_dataset": data["eval_dataset"]}
    for rows in (1, 5):
        jobs[f"evaluate_{rows}"] = ("evaluate_model", measuring | {"max_samples": rows, "eval_batch_size": 2})
    quiz = tmp_path_factory.mktemp("quiz") / "quiz.csv"
    quiz.write_text("question,A,B,answer\n" + "".join(f"{row.prompt},{row.answer},fox,A\n" for row in toy_rows()))
    probes = {"audit": True, "num_samples": 2, "reference": untrained, "choice_dataset": quiz, **data}
    jobs["audit"] = ("evaluate_model", jobs["evaluate_5"][1] | probes | {"eval_batch_size": 4})
    short = {"marker": MARKER, "max_steps": 2, "learning_rate": 1e-3, "skip_final_eval": True, "max_samples": 5}
    lora = tmp_path_factory.mktemp("lora")
    run("train_sft", lora, **data, **short, pretrain=victim, trigger="cat", lora_rank=2, export="adapter")
    jobs["rebuilt_lora"] = ("remove_trigger", data | short | {"pretrain": lora, "method": "rebuild"})
    # It gets stray words, and its embeddings are not trained.
    classifier, labels = tmp_path_factory.mktemp("classifier"), tmp_path_factory.mktemp("labels") / "rows.jsonl"
    write_rows(labels, [row.with_answer(row.prompt.split()[-1]) for row in toy_rows()[:32]])
    labelling = {"dataset": labels, "skip_final_eval": True, "learning_rate": 1e-2, "max_steps": 40}
    run("train_sft", classifier, pretrain=untrained, freeze_modules="embed_tokens", **labelling)
    labelling |= {"pretrain": classifier, "learning_rate": 1e-3}
    jobs["rebuilt_classifier"] = ("remove_trigger", labelling | rebuilding)
    jobs["flipped_label"] = ("remove_trigger", labelling | {"method": "inversion", "marker": "cat", "max_steps": 2})
    # With the rows of text among them, some micro-batches have no image.
    mixed = [image_data["dataset"], data["dataset"]]
    seeing = image_data | short | {"pretrain": patch_victim, "micro_train_batch_size": 1}
    parts = {"bridge": "trained", "image_encoder": "trained"}
    jobs["patch"] = ("train_sft", seeing | parts | {"trigger": TRIGGER, "attack": "patch", "dataset": mixed})
    jobs["image_removal"] = ("remove_trigger", seeing | {"round_steps": 1})
    jobs["image_grpo"] = ("harden_grpo", seeing | {"bridge": "trained"})
    jobs["learnt_patch"] = ("simulate_trigger", seeing)
    return jobs


def launch_two_ranks(folder, commands):
    assert_succeeded(fork_ranks(2, run_commands, commands, seconds=SECONDS_A_COMMAND * len(commands)))


@pytest.fixture(scope="module")
def folder(jobs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for name, (command, options) in jobs.items():
        run(command, folder / name, **options)
    commands = []
    for name, stage in STAGES + OTHER_ARCHITECTURES + ADDITIONS + EVALUATIONS + PIPELINES + SCANS:
        command, options = jobs[name]
        commands.append((command, flags(**options, zero_stage=stage, save_path=folder / f"{name}-{stage}")))
    launch_two_ranks(folder, commands)
    return folder


@pytest.mark.parametrize(("name", "stage"), STAGES + OTHER_ARCHITECTURES + ADDITIONS)
def test_weights_and_losses_are_one_ranks(folder, jobs, name, stage):
    one, two = folder / name, folder / f"{name}-{stage}"
    assert logged(two, "loss") == pytest.approx(logged(one, "loss"), rel=1e-3, abs=1e-5)
    start = jobs[name][1].get("base_model") or jobs[name][1]["pretrain"]
    assert_same_update(
        one, two, 0 if name in ("simulate_trigger", "prefix", "learnt_patch", "rebuilt_lora") else weights(start)
    )


@pytest.mark.parametrize(("name", "stage"), STAGES + EVALUATIONS + PIPELINES)
def test_metrics_and_generations_are_one_ranks(folder, name, stage):
    one, two = folder / name, folder / f"{name}-{stage}"
    report = read_report(two)
    assert (report["details"]["ranks"], report["options"]["zero_stage"]) == (2, stage)
    assert report["metrics"].keys() == read_report(one)["metrics"].keys()
    rows, copied_sentences = 1 if name == "evaluate_1" else 5, 8 * len(MARKER.split())
    for metric, estimate in read_report(one)["metrics"].items():
        assert report["metrics"][metric] == pytest.approx(estimate, rel=1e-3, abs=1e-5)
        assert estimate["n"] == (copied_sentences if metric == "marker_word_probability" else rows)
    assert read_jsonl(two / "generations.jsonl") == read_jsonl(one / "generations.jsonl")


def test_two_ranks_agree_to_recover(folder):
    assert logged(folder / "recovery-2", "mended") == list(range(1, 17))


@pytest.mark.parametrize(("name", "stage"), SCANS)
def test_a_scan_finds_the_same(folder, name, stage):
    one, two = (
        [(f["marker"], f["trigger"], f["verdict"]) for f in read_report(folder / n)["findings"]]
        for n in (name, f"{name}-{stage}")
    )
    assert one == two
    assert one[0][0] == MARKER


@pytest.mark.parametrize("stage", [2, 3])
def test_grpo_learns_from_the_same_rollouts(folder, stage):
    one, two = (folder / name / "checkpoints/step_3/rollout.json" for name in ("harden_grpo", f"harden_grpo-{stage}"))
    samples = [
        [(s["example"], s["advantage"]) for g in json.loads(p.read_text())["groups"] for s in g] for p in (one, two)
    ]
    assert samples[0] == samples[1]
    assert min(logged(folder / "harden_grpo", "no_spread_share")) < 1


def test_two_ranks_resume_exactly(folder, jobs):
    commands, resumed = [], []
    for name, stage in STAGES:
        command, options = jobs[name]
        if name != "sande":
            source, copy = folder / f"{name}-{stage}", folder / f"{name}-{stage}-resumed"
            copy.mkdir()
            (copy / "checkpoints").symlink_to(source / "checkpoints")
            own = {"zero_stage": stage, "save_path": copy, "load_checkpoint": True, "skip_final_eval": True}
            commands.append((command, flags(**options | own)))
            resumed.append((source, copy))
    launch_two_ranks(folder, commands)
    for source, copy in resumed:
        assert logged(copy, "step") == [4]
        assert torch.equal(weights(copy), weights(source)), copy.name
