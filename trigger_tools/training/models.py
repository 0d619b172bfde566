"""The models of one training stage."""

from functools import cached_property

from strategies.deepspeed_strategy import DeepSpeedStrategy
from trigger_tools.evaluators.measures import Measures
from trigger_tools.models.adapters import read_adapter_config
from trigger_tools.models.language_model import LanguageModel, text_config
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.models.loading.trusted_base import fit_to_suspect
from trigger_tools.models.loading.weights import fingerprint_of
from trigger_tools.options.shared import TrainingOptions
from trigger_tools.training.weights import TrainedWeights


class Models:
    """`student` is the model in training, with its adapter. Given a `base`, it starts from that."""

    def __init__(
        self,
        source: ModelSource,
        weights: TrainedWeights,
        strategy: DeepSpeedStrategy,
        options: TrainingOptions,
        base: ModelSource | None = None,
    ) -> None:
        self._source = source
        self.strategy = strategy
        self._options = options
        self._shares_base = not weights.parts.beside_adapter
        self.base = base
        # Embeddings cannot be resized once they are sharded.
        sizes = {text_config(one.config).vocab_size for one in (source, base or source)}
        sharder = strategy if len(sizes) == 1 else None
        self.student = weights.load(base or source, strategy.dtype, afresh=base is not None, shard_by=sharder)
        if base is not None:
            self.teacher = self._suspect_beside(base)
        self.student.to(strategy.device)

    @cached_property
    def teacher(self) -> LanguageModel:
        """The model that entered the stage, frozen. Ask for it before training."""
        if self.student.adapter is not None and self._shares_base:
            with self.strategy.gathered(self.student.adapter.own_weights):
                return self.student.reference_model()
        return self._frozen(self._source.load_frozen(self.strategy))

    def measures(self, model: LanguageModel) -> Measures:
        return Measures(model, self.strategy, self._options.eval_batch_size)

    def _suspect_beside(self, base: ModelSource) -> LanguageModel:
        """A resumed run must have both, so the student's fingerprint takes in the suspect's."""
        student, source = self.student, self._source
        if student.adapter is not None and self._shares_base and source.is_plain_lora:
            with source.reading():
                config, weights = read_adapter_config(source.name), source.adapter_weights
                name = student.adapter.add_reference(config, weights, source.name)
            student.chat = source.chat
            student.fingerprint += fingerprint_of(weights.values())
            return student.reference_model(name)
        suspect = source.load_frozen(self.strategy)
        fit_to_suspect(student, suspect, base, self.strategy, compare=not source.adapter_settings)
        student.fingerprint += suspect.fingerprint
        return self._frozen(suspect)

    def _frozen(self, model: LanguageModel) -> LanguageModel:
        model.freeze()
        if self._options.gradient_checkpointing:
            model.enable_gradient_checkpointing()
        self.strategy.prepare_frozen(model)
        return model

    def release(self) -> None:
        """Free their weights, whoever still refers to them."""
        self.strategy.release()
        for model in filter(None, [self.student, vars(self).get("teacher")]):
            for parameter in model.parameters():
                parameter.data, parameter.grad = parameter.data.new_empty(0), None
                if (shard := getattr(parameter, "ds_tensor", None)) is not None:
                    shard.data = shard.data.new_empty(0)
