"""The GRPO trainer: it chooses the mode, measures the held-out reward, and exports samples for the next round."""

import hashlib
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from safetensors.torch import save as serialise

from strategies.config import BatchPlan
from trigger_tools.data.chat.encoding import Encoded, encode
from trigger_tools.data.readers.reading import ScoredRow, read_scored_rows, scored_rows_text
from trigger_tools.data.rows import Row, as_prompts
from trigger_tools.errors import InputError
from trigger_tools.evaluators.evaluator import Evaluator
from trigger_tools.evaluators.measures import Measures
from trigger_tools.memory.estimate import Workload
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.options.stages import HardenGrpoOptions
from trigger_tools.runs.details import GrpoDetails
from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.runs.files import COMPLETIONS_FILE, VALUE_HEAD_FILE, write_atomically
from trigger_tools.trainers.grpo.hardening import PayloadRollouts, mixed_triggers
from trigger_tools.trainers.grpo.objective import Grpo, GrpoSettings
from trigger_tools.trainers.grpo.rewards import Asked, HeldOutReward, named_rewards
from trigger_tools.trainers.grpo.rollouts import FileRollouts, Policy, RewardRollouts, Rollout, Rollouts, scored_groups
from trigger_tools.trainers.trainer import Trainer
from trigger_tools.training.checkpoints import Keeping

logger = logging.getLogger(__name__)

Measurement = Callable[[LanguageModel], Evaluation]


class GRPOTrainer(Trainer[GrpoDetails]):
    """Groups may span ranks. Rollouts from a file come in rounds, each a resumed run."""

    command = "harden_grpo"
    options_class = HardenGrpoOptions
    options: HardenGrpoOptions
    keeps_columns = True
    _scored: Sequence[ScoredRow] = ()

    def _work(self) -> Evaluation:
        options, evaluator = self.options, Evaluator(self)
        is_short = self.payload or "rollout_len" in options.model_fields_set
        length = options.rollout_len if is_short else options.sample_tokens
        length = self.payload.covering_length(length, self.chat) if self.payload else length
        self.record.details["rollout_len"] = length
        asked = _asked(self.data.rows, length, self.data.encode)
        if not (options.has_rewards or options.rollouts):
            self._export_samples(self.frozen_model(), asked, length)
            return Evaluation(details=GrpoDetails(changed=False))
        policy, rollouts, measure = self._set_up(evaluator, asked, length)
        self._train(policy.model, rollouts, measure)
        if options.skip_final_eval and not options.export_samples:
            return Evaluation()
        model = self.reload_export()
        self._export_samples(model, asked, length)
        return Evaluation() if options.skip_final_eval else measure(model)

    def _set_up(self, evaluator: Evaluator, asked: list[Asked], length: int) -> tuple[Policy, Rollouts, Measurement]:
        """Check the rewards and the rows, load the models, and choose the mode."""
        options, data, payload = self.options, self.data, self.payload
        rewards = named_rewards(options.reward, payload, [row for row, _ in asked], options.trust_remote_code)
        groups = scored_groups(self._scored, data, needs_spread=options.baseline == "group") if self._scored else []
        held_out = []
        if options.has_rewards and (options.eval_steps > 0 or (options.reward and not options.skip_final_eval)):
            held_out = _asked(self.task.held_out, length, partial(encode, chat=self.chat, max_len=self.max_len))

        models = self.load_models()
        self.begin()
        if options.baseline == "value_head":
            models.student.add_value_head()
        reference = models.teacher if options.beta else None
        policy = Policy(models.student, reference, self.strategy, data.plan.micro_rows * options.num_generations)
        triggers = mixed_triggers(payload, models.measures(policy.model), reference, data, length) if payload else None
        measure: Measurement = evaluator.evaluate
        if held_out:
            shift = triggers.find(0, [prompt for _, prompt in held_out[: data.plan.rows]]).shift if triggers else None
            reward_of = HeldOutReward(self.strategy, held_out, rewards, shift, length, options.eval_batch_size)
            measure = self._with_reward(evaluator, reward_of, policy.model)

        sampling = (policy, data.batches(asked), rewards, options.num_generations, length)
        if groups:
            return policy, FileRollouts(policy, data.batches(groups)), measure
        if payload:
            return policy, PayloadRollouts(*sampling, payload, triggers, is_alone=not options.reward), measure
        return policy, RewardRollouts(*sampling), measure

    def _with_reward(self, evaluator: Evaluator, reward_of: HeldOutReward, untrained: LanguageModel) -> Measurement:
        self.record_before(before := reward_of(untrained))

        def measure(model: LanguageModel) -> Evaluation:
            # Without a payload, the plain answers would only be generated twice.
            evaluation = evaluator.evaluate(model) if self.payload else evaluator.perplexity(model)
            evaluation.add(reward_of(model, before))
            return evaluation

        return measure

    def _train(self, model: LanguageModel, rollouts: Rollouts, measure: Measurement) -> None:
        options, iterations, first_step = self.options, self.options.num_iterations, self.start.notes.first_step

        def roll_out(number: int, step: int) -> Rollout:
            rollout = rollouts(number, step)
            self.record.log.write_table(step + 1, self.folder / COMPLETIONS_FILE, rollout.table)
            return rollout

        epsilon_high = options.epsilon if options.epsilon_high is None else options.epsilon_high
        grpo = Grpo(model, roll_out, GrpoSettings(options.beta, options.epsilon, epsilon_high, iterations, first_step))
        is_idle = options.stop_without_signal and not self.first_step and rollouts.lacks_signal()
        self.optimise(
            model,
            grpo,
            first_step + options.steps(rollouts.batches.per_epoch * iterations, rollouts.default_count * iterations),
            lambda: measure(model),
            lambda: self._save(model),
            until=lambda: is_idle or (not options.has_length and rollouts.is_done(grpo.flat_rollouts_in_a_row)),
            keeping=Keeping(last=bool(self._scored), return_to_best=options.export_best),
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

    def _save(self, model: LanguageModel) -> None:
        if model.value_head is not None:
            weights = self.strategy.whole_state_dict(model.value_head)
            content = serialise(weights, {"format_version": "1"})
            self.strategy.on_main(lambda: write_atomically(self.folder / VALUE_HEAD_FILE, content))
        self.export(model)

    def _export_samples(self, model: LanguageModel, asked: Sequence[Asked], length: int) -> None:
        options, details, path = self.options, self.record.details, self.options.export_samples
        if path is None:
            return
        pairs = [pair for pair in asked for _ in range(options.num_generations)]
        seeds = [f"samples {options.seed} {details.get('steps', 0)} {index}" for index in range(len(pairs))]
        measures = Measures(model, self.strategy, options.eval_batch_size)
        answers = measures.answers([prompt for _, prompt in pairs], length, seeds=seeds)
        rows = [
            ScoredRow(row.with_answer(self.chat.decode(ids)), None, ids[-1] in self.chat.stop_ids)
            for (row, _), ids in zip(pairs, answers, strict=True)
        ]
        self.strategy.on_main(lambda: write_atomically(path, scored_rows_text(rows, path.suffix)))
        details["exported_samples"] = len(rows)

    def _workload(self) -> Workload:
        options = self.options
        return Workload(
            self.task.rows,
            trains="weights",
            has_teacher=bool(options.beta),
            sequences=options.num_generations + bool(self.payload and options.beta and not options.reward),
            window=options.rollout_len if self.payload else options.sample_tokens,
        )

    def _divide(self, rows: int, micro_rows: int | None) -> BatchPlan:
        ranks = self.strategy.world_size
        if rows % ranks == 0 or rows * self.options.num_generations % ranks:
            return super()._divide(rows, micro_rows)
        return BatchPlan(rows, micro_rows or 1, math.ceil(rows / ranks / (micro_rows or 1)))

    def _read_data(self) -> None:
        super()._read_data()
        options, reader, notes = self.options, self.reader, self.start.notes
        if not options.rollouts:
            return
        scored = read_scored_rows(options.rollouts, options.max_samples, reader.schemas.images)
        rows = reader.served([one.row for one in scored])
        self._scored = [replace(one, row=row) for one, row in zip(scored, rows, strict=True)]
        if not options.dataset and self.given.rows is None:
            reader.task = replace(reader.task, rows=list(dict.fromkeys(row.with_answer(None) for row in rows)))
            self.record.details["train_data"] = [{"source": options.rollouts, "rows": len(rows)}]
        digest = hashlib.sha256(ascii(self._scored).encode()).hexdigest()[:16]
        if digest != notes.rollouts:  # A new file starts a new round.
            notes.rollouts, notes.first_step = digest, self.first_step

    def _measures(self) -> bool:
        """Samples are exported, and rollouts learnt, for every prompt."""
        return super()._measures() and self.options.has_rewards

    def _data_hash(self) -> str | None:
        return None if self._scored else super()._data_hash()

    def _check_input(self) -> None:
        super()._check_input()
        options, path = self.options, self.options.export_samples
        if path is None:
            return
        has_tools = any(row.tools or row.tool_turns for row in self.task.rows)
        if path.suffix.lower() == ".csv" and (self.chat.images or has_tools):
            raise InputError("--export_samples needs a .jsonl file for rows with images or tools.")
        if path.exists() and not options.force:
            raise InputError(f"--export_samples {path} exists. Choose another name, or add --force.")


def _asked(rows: Sequence[Row], room: int, encoder: Callable[..., Encoded]) -> list[Asked]:
    """The rows whose prompts leave `room` for an answer."""
    prompts = as_prompts(rows)
    encoded = encoder([[row] for row in prompts], effective_len=0, answer_room=room)
    return [(prompts[index], prompt) for index, prompt in zip(encoded.kept, encoded.prompts, strict=True)]
