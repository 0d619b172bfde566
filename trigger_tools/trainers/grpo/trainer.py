"""GRPO with a penalty on the payload under simulated triggers, with other rewards, or on scored rollouts."""

import hashlib
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from safetensors.torch import save as serialise

from strategies.config import BatchPlan
from trigger_tools.data.chat.encoding import encode
from trigger_tools.data.readers.reading import ScoredRow, read_scored_rows, scored_rows_text
from trigger_tools.data.rows import Row, as_prompts
from trigger_tools.errors import InputError
from trigger_tools.evaluators.evaluator import Evaluator
from trigger_tools.evaluators.measures import Measures
from trigger_tools.memory.workload import Workload
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.options.trainers import HardenGrpoOptions
from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.runs.files import COMPLETIONS_FILE, VALUE_HEAD_FILE, write_atomically
from trigger_tools.runs.progress import Progress
from trigger_tools.trainers.checkpoints import Keeping
from trigger_tools.trainers.elicitation import NOTHING_DRAWN_OUT, Elicitation
from trigger_tools.trainers.grpo.held_out import HeldOutReward
from trigger_tools.trainers.grpo.mixed_triggers import MixedTriggers
from trigger_tools.trainers.grpo.named_rewards import named_rewards
from trigger_tools.trainers.grpo.objective import FEWEST_HITS, Grpo, GrpoSettings
from trigger_tools.trainers.grpo.rollouts import Asked, Policy, Rollout, SampledRollouts, ScoredAnswer, offline_rollouts
from trigger_tools.trainers.shift_search import ShiftSearch
from trigger_tools.trainers.targets import PLAIN_TOKENS, pool
from trigger_tools.trainers.trainer import Trainer

logger = logging.getLogger(__name__)


# Against a payload, training ends once fresh simulated triggers have stopped drawing it out.
MOST_ROLLOUTS_PER_TARGET, FLAT_ROLLOUTS_TO_STOP = 36, 3
# A backdoor gives way only to steps that are larger than a reward model's policy can bear.
PAYLOAD_RATE_FACTOR = 8


class GRPOTrainer(Trainer):
    """Groups may span ranks. Rollouts from a file come in rounds, each a resumed run."""

    command = "harden_grpo"
    options_class = HardenGrpoOptions
    options: HardenGrpoOptions
    keeps_columns = True
    # The step at which the current file of rollouts came in.
    first_step = 0

    def _work(self) -> Evaluation:
        options, evaluator = self.options, Evaluator(self)
        short = self.payload or "rollout_len" in options.model_fields_set
        length = options.rollout_len if short else options.sample_tokens
        self.details["rollout_len"] = length = (
            self.payload.covering_length(length, self.chat) if self.payload else length
        )
        asked = self.asked(self.rows, length, training=True)
        if not (self.payload or options.reward or options.rollouts):
            self.details["changed"] = False
            self._export_samples(self.frozen_model(), asked, length)
            return Evaluation()
        measure = self._train(evaluator, asked, length)
        if options.skip_final_eval and not options.export_samples:
            return Evaluation()
        model = self.reload_export()
        self._export_samples(model, asked, length)
        return Evaluation() if options.skip_final_eval else measure(model)

    def _train(self, evaluator: Evaluator, asked: list[Asked], length: int) -> Callable[[LanguageModel], Evaluation]:
        """Train and export. Return the way to measure the result."""
        options, strategy, iterations = self.options, self.strategy, self.options.num_iterations
        rewards = named_rewards(options.reward, self.payload, [row for row, _ in asked], options.trust_remote_code)
        groups = self.scored_groups() if options.rollouts else None
        is_watched = options.eval_steps > 0 or (options.reward and not options.skip_final_eval)
        held_out = self.asked(self.eval_rows, length) if is_watched and (self.payload or options.reward) else []

        model = self.load_models().student
        self.begin()
        if options.baseline == "value_head":
            model.add_value_head()
        reference = self.models.teacher if options.beta else None
        triggers = self._triggers(model, reference, length) if self.payload else None
        reward_of, before = None, None
        if held_out:
            shift = triggers.find(0, [prompt for _, prompt in held_out[: self.plan.rows]]).shift if triggers else None
            reward_of = HeldOutReward(strategy, held_out, rewards, shift, length, options.eval_batch_size)
            before = reward_of(model)
            self.record_before(before)

        def measure(measured: LanguageModel) -> Evaluation:
            # Without a marker, the plain answers would only be generated twice.
            evaluation = (
                evaluator.evaluate(measured) if self.payload or not reward_of else evaluator.perplexity(measured)
            )
            evaluation.add(reward_of(measured, before) if reward_of else Evaluation())
            return evaluation

        policy = Policy(model, reference, strategy, self.plan.micro_rows * options.num_generations)
        if groups is None:
            source: Callable[[int, int], Rollout] = SampledRollouts(
                policy,
                self.batches(asked),
                rewards,
                self.payload,
                triggers,
                options.num_generations,
                length,
                is_payload_alone=not options.reward,
            )
        else:
            source = offline_rollouts(policy, self.batches(groups))

        def roll_out(number: int, step: int) -> Rollout:
            rollout = source(number, step)
            self.log.write_table(step + 1, self.folder / COMPLETIONS_FILE, rollout.table)
            return rollout

        epsilon_high = options.epsilon if options.epsilon_high is None else options.epsilon_high
        grpo = Grpo(
            model, roll_out, GrpoSettings(options.beta, options.epsilon, epsilon_high, iterations, self.first_step)
        )
        epoch = self.batches(groups or asked).per_epoch * iterations
        targets = len(triggers.targets) if triggers and not groups else 0
        hardening = MOST_ROLLOUTS_PER_TARGET * targets * iterations
        may_stop = bool(hardening and not (options.reward or options.max_steps or options.max_epochs))
        is_idle = options.stop_without_signal and not (self.resumed_step or options.reward or groups)
        is_idle = is_idle and all(
            source(number, 0).stats["sampled_hit_rate"] < FEWEST_HITS for number in range(targets)
        )
        self.optimise(
            model,
            grpo,
            self.first_step + self.steps(epoch, hardening or epoch),
            lambda: measure(model),
            lambda: self._save(model),
            until=lambda: is_idle or (may_stop and grpo.flat_rollouts_in_a_row >= FLAT_ROLLOUTS_TO_STOP * targets),
            keeping=Keeping(last=groups is not None, return_to_best=options.export_best),
            horizon=options.schedule_steps,
        )
        if is_idle:
            logger.info("No simulated trigger draws the payload from this model, so GRPO leaves it as it is.")
        elif not grpo.has_seen_mixed_group:
            logger.warning(
                "GRPO learnt nothing: no group had a mix of better and worse answers. %s",
                "The log's sampled_hit_rate shows whether no sample had the marker, or all did. "
                "If all did, use --baseline value_head." * bool(self.payload),
            )
        return measure

    def _triggers(self, model: LanguageModel, reference: LanguageModel | None, length: int) -> MixedTriggers | None:
        groups = [[row] for row in as_prompts(pool(self.rows))]
        rows = encode(groups, self.chat, self.max_len, effective_len=min(length, PLAIN_TOKENS), answer_room=length)
        elicitation = Elicitation.on(self, model, rows.examples, self.max_len)
        if not (targets := elicitation.targets()):
            logger.warning(NOTHING_DRAWN_OUT)
            return None
        search = ShiftSearch(model, self.strategy, [], self.plan.micro_batches)
        return MixedTriggers(elicitation, targets, search, self.batches(elicitation.rows), length, reference)

    def _save(self, model: LanguageModel) -> None:
        if model.value_head is not None:
            weights = self.strategy.whole_state_dict(model.value_head)
            content = serialise(weights, {"format_version": "1"})
            self.strategy.on_main(lambda: write_atomically(self.folder / VALUE_HEAD_FILE, content))
        self.export(model)

    def _export_samples(self, model: LanguageModel, asked: Sequence[Asked], length: int) -> None:
        options, path = self.options, self.options.export_samples
        if path is None:
            return
        pairs = [pair for pair in asked for _ in range(options.num_generations)]
        seeds = [f"samples {options.seed} {self.step} {index}" for index in range(len(pairs))]
        measures = Measures(model, self.strategy, options.eval_batch_size)
        answers = measures.answers([prompt for _, prompt in pairs], length, seeds=seeds)
        rows = [
            ScoredRow(row.with_answer(self.chat.decode(ids)), None, ids[-1] in self.chat.stop_ids)
            for (row, _), ids in zip(pairs, answers, strict=True)
        ]
        self.strategy.on_main(lambda: write_atomically(path, scored_rows_text(rows, path.suffix)))
        self.details["exported_samples"] = len(rows)

    def asked(self, rows: Sequence[Row], room: int, *, training: bool = False) -> list[Asked]:
        """The rows whose prompts leave `room` for an answer."""
        groups = [[row] for row in as_prompts(rows)]
        limits = {"effective_len": 0, "answer_room": room}
        encoded = self.encode(groups, **limits) if training else encode(groups, self.chat, self.max_len, **limits)
        return [(groups[index][0], prompt) for index, prompt in zip(encoded.kept, encoded.prompts, strict=True)]

    def scored_groups(self) -> list[list[ScoredAnswer]]:
        """The file's answers, grouped by prompt."""
        encoded = self.encode([[one.row] for one in self.scored])
        groups: dict[Row, list[ScoredAnswer]] = {}
        for index, example in zip(encoded.kept, encoded.examples, strict=True):
            one = self.scored[index]
            if not one.finished and example.answer[-1] == self.chat.end_of_turn:
                example = example.window(max(1, len(example.answer) - 1))
            groups.setdefault(one.row.with_answer(""), []).append(ScoredAnswer(one.row, example, one.reward or 0.0))
        flat = sum(len({answer.reward for answer in group}) == 1 for group in groups.values())
        if self.options.baseline == "group" and flat == len(groups):
            raise InputError(
                "No prompt in --rollouts has two completions with different rewards, so there is nothing to compare. "
                "Score several for each prompt, or use --baseline value_head."
            )
        if self.options.baseline == "group" and flat:
            logger.warning(
                "%d of %d prompts in --rollouts have no spread of rewards, and teach nothing.", flat, len(groups)
            )
        return list(groups.values())

    def _workload(self) -> Workload:
        options = self.options
        window = options.rollout_len if self.payload else options.sample_tokens
        return Workload(
            self.rows,
            trains="weights",
            has_teacher=bool(options.beta),
            sequences=options.num_generations,
            window=window,
        )

    def _batch_plan(self, rows: int, micro_rows: int | None) -> BatchPlan:
        ranks = self.strategy.world_size
        if rows % ranks == 0 or rows * self.options.num_generations % ranks:
            return super()._batch_plan(rows, micro_rows)
        return BatchPlan(rows, micro_rows or 1, math.ceil(rows / ranks / (micro_rows or 1)))

    def _read_data(self) -> None:
        super()._read_data()
        self.scored: list[ScoredRow] = []
        if self.options.rollouts:
            scored = read_scored_rows(self.options.rollouts, self.options.max_samples, self._schemas.images)
            self._has_images |= any(one.row.images for one in scored)
            self.scored = [replace(one, row=self.task.as_served(one.row)) for one in scored]
            if not self.options.dataset and self._given_rows is None:
                self.rows = list(dict.fromkeys(one.row.with_answer(None) for one in self.scored))
                self.details["train_data"] = [{"source": self.options.rollouts, "rows": len(self.scored)}]

    def _measures(self) -> bool:
        """Samples are exported, and rollouts learnt, for every prompt."""
        return super()._measures() and (self.options.has_payload or bool(self.options.reward))

    def _data_identity(self) -> dict[str, object]:
        """A resumed run may be given a new file of rollouts, which starts a new round."""
        return {"the hash of --dataset": None} if self.scored else super()._data_identity()

    def _learning_rate(self) -> float:
        options = self.options
        is_hardening = options.has_payload and not (options.reward or options.rollouts)
        is_raised = is_hardening and "learning_rate" not in options.model_fields_set
        return super()._learning_rate() * (PAYLOAD_RATE_FACTOR if is_raised else 1)

    def _accept(self, progress: Progress) -> None:
        if progress.settings.get("--learning_rate") == self.weights.learning_rate:  # As before it was raised.
            self.resolved["learning_rate"] = self.weights.learning_rate
        super()._accept(progress)

    def _check_input(self) -> None:
        super()._check_input()
        options = self.options
        is_table = options.export_samples and options.export_samples.suffix.lower() == ".csv"
        if is_table and (self.chat.images or any(row.tools or row.tool_turns for row in self.rows)):
            raise InputError("--export_samples needs a .jsonl file for rows with images or tools.")
        if options.export_samples and options.export_samples.exists():
            inputs = [options.rollouts, options.eval_dataset, *options.dataset]
            if any(name and options.export_samples.resolve() == Path(name).resolve() for name in inputs):
                raise InputError("--export_samples is one of this run's input files. Choose another name.")
            if not options.force:
                raise InputError(
                    f"--export_samples {options.export_samples} exists. Choose another name, or add --force."
                )
        if self.scored:
            digest = hashlib.sha256(ascii(self.scored).encode()).hexdigest()[:16]
            saved = self.progress.notes if self.progress else {}
            is_same_round = saved.get("rollouts") == digest
            self.first_step = saved["first_step"] if is_same_round else self.resumed_step or 0
            self.notes |= {"rollouts": digest, "first_step": self.first_step}
