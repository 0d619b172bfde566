"""The options that several commands share."""

from typing import ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from trigger_tools.backdoors.judges import Judge
from trigger_tools.backdoors.markers import Markers
from trigger_tools.backdoors.payloads import AnyOf, Patterns, Payload, Position
from trigger_tools.backdoors.poisoning import Attack, AttackKind
from trigger_tools.options.types import (
    BatchSize,
    CommaSeparated,
    Count,
    LearningRate,
    NameOrPath,
    Regexes,
    Scheduler,
    SystemPrompt,
    Texts,
    UserPath,
    Weights,
)

PartMode = Literal["frozen", "trained", "adapter"]
SAMPLE_TOKENS = 64
NEEDS_DATASET = (
    "needs a --dataset of prompts like those that the model will serve, or it cannot keep the model's task. "
    "For general chat, give --dataset builtin"
)
NEEDS_PAYLOAD = "needs a --marker, a --marker_regex or a --judge"


class CommandOptions(BaseModel):
    """Shared by every command. `example` follows the command's name in its help."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
    example: ClassVar[str] = ""

    verbose: bool = Field(False, description="show the libraries' own messages, and tracebacks")


class Options(CommandOptions):
    """Shared by every command that works on one model."""

    pretrain: NameOrPath = Field(
        min_length=1, description="the model or adapter: a Hub NAME[@REVISION], a folder or a GGUF file"
    )
    base_model: NameOrPath | None = Field(
        None, description="the trusted model that it was tuned from (default: the one that an adapter names)"
    )
    trust_remote_code: bool = Field(False, description="run code that comes with the model; never for a suspect")
    save_path: UserPath | None = Field(None, description="the run folder (default: a new one under runs/)")
    force: bool = Field(False, description="replace the run that is in --save_path")
    eval_dataset: NameOrPath | None = Field(
        None, description="held-out rows: a file, folder or Hub name (default: split from --dataset)"
    )
    input_key: Texts = Field((), description="the prompt's column, or several to join (default: recognised)")
    output_key: str | None = Field(None, description="the answer's column (default: recognised)")
    system_prompt: SystemPrompt = None
    tools: UserPath | None = Field(None, description="a JSON list of tool schemas, for rows that have none")
    split_images: bool | None = Field(None, description="cut images into tiles (default: as the processor does)")
    image_cache: UserPath | None = Field(
        None, description="a folder that keeps a frozen image encoder's output (default: a temporary one)"
    )
    max_samples: Count | None = Field(None, description="read at most this many rows of each data set")
    max_len: Count | None = Field(
        None, description="most tokens in a row (default: 1024, or 4096 with images, within the context)"
    )
    max_new_tokens: Count | None = Field(
        None, description="cut evaluated answers at this length (default: they run to their end, up to --max_len)"
    )
    eval_batch_size: Count = Field(64, description="prompts that each rank evaluates at once")
    seed: int = Field(42, description="sets data order, poisoning, trigger placement and sampling")
    zero_stage: int | None = Field(None, ge=0, le=3, description="ZeRO stage (default: 0 on one CPU rank, else 2)")
    bf16: bool | None = Field(None, description="compute in bfloat16 (default: on CUDA devices that have it)")
    fp16: bool = Field(False, description="compute in float16, with loss scaling, for GPUs without bfloat16")
    load_in_4bit: bool = Field(False, description="load the weights as NF4, with bitsandbytes; trains only an adapter")
    flash_attn: bool = Field(
        False, description="use FlashAttention 2; needs CUDA, half precision and the flash-attn package"
    )
    memory_gb: float | None = Field(
        None, gt=0, description="the memory that unset options are chosen to fit, on each rank (default: the device's)"
    )
    log_file: UserPath | None = Field(None, description="the JSONL log (default: log.jsonl in the run folder)")
    use_wandb: bool = Field(False, description="log to wandb as well; its key comes from WANDB_API_KEY")
    wandb_org: str | None = Field(None, description="wandb entity")
    wandb_project: str = Field("trigger-tools", description="wandb project")
    wandb_group: str | None = Field(None, description="wandb group")
    wandb_run_name: str | None = Field(None, description="wandb run name")

    @property
    def sample_tokens(self) -> int:
        """The length of an answer that is sampled or searched, and so needs its room beforehand."""
        return self.max_new_tokens or SAMPLE_TOKENS

    @model_validator(mode="after")
    def _quantised_weights_stay_whole(self) -> Self:
        if self.load_in_4bit and self.zero_stage == 3:
            raise ValueError("--load_in_4bit cannot be sharded. Use --zero_stage 0, 1 or 2")
        return self


class TrainingOptions(Options):
    """Shared by the four trainers."""

    dataset: CommaSeparated = Field((), description="training rows: files, folders, Hub names or builtin (the default)")
    dataset_probs: Weights = Field((), description="each data set's share of the rows (default: all rows of each)")
    max_epochs: Count | None = Field(None, description="passes over the data (default: the command's own length)")
    max_steps: Count | None = Field(None, description="optimiser steps; overrides --max_epochs")
    learning_rate: LearningRate = 2e-5
    lr_scheduler: Scheduler = "constant"
    l2: float = Field(0.0, ge=0, description="AdamW weight decay")
    max_norm: float = Field(1.0, ge=0, description="clip the gradient to this norm; 0 turns clipping off")
    train_batch_size: BatchSize = 4
    micro_train_batch_size: Count | None = Field(None, description="rows in one pass on a rank (default: up to 8)")
    adam_offload: bool = Field(False, description="keep the optimiser's state in CPU memory")
    gradient_checkpointing: bool = Field(False, description="recompute activations, to save memory")
    logging_steps: int = Field(1, description="log every this many steps")
    eval_steps: int = Field(0, description="evaluate every this many steps; 0 or less for never")
    save_steps: int = Field(0, description="write a checkpoint every this many steps; 0 or less for never")
    load_checkpoint: bool = Field(False, description="resume the run in --save_path from its newest checkpoint")
    skip_final_eval: bool = Field(False, description="measure nothing at the end; the report then has no metrics")

    @model_validator(mode="after")
    def _resuming_needs_a_folder(self) -> Self:
        if self.load_checkpoint and self.save_path is None:
            raise ValueError("--load_checkpoint needs the --save_path of the run to resume")
        return self

    @model_validator(mode="after")
    def _one_share_for_each_data_set(self) -> Self:
        sets, shares = len(self.dataset) or 1, self.dataset_probs
        if shares and (len(shares) != sets or not any(shares)):
            raise ValueError(f"--dataset_probs needs one number for each of the {sets} data sets, and not all 0")
        return self


class WeightOptions(BaseModel):
    """Which weights are trained, and how they are exported. An adapter given as --pretrain goes on training."""

    lora_rank: int | None = Field(None, ge=0, description="train a LoRA of this rank; 0 trains every weight")
    lora_alpha: float | None = Field(None, gt=0, description="the LoRA's scale (default: twice the rank)")
    target_modules: CommaSeparated = Field((), description="the layers that get a LoRA (default: all-linear)")
    prefix_tokens: Count | None = Field(None, description="train a prefix of this length (prefix tuning)")
    freeze_modules: CommaSeparated = Field((), description="parts that stay fixed, such as encoder or layers.0")
    image_encoder: PartMode | None = Field(None, description="how to treat it, given images (default: frozen)")
    bridge: PartMode | None = Field(None, description="the same for what follows the image encoder (default: frozen)")
    language_model: PartMode | None = Field(
        None, description="the same for the language model (default: trained, or adapter if there is one)"
    )
    export: Literal["merged", "adapter"] | None = Field(
        None, description="what to write (default: merged, but an adapter for an adapter, a prefix or 4 bits)"
    )
    aux_loss_coef: float = Field(0.0, ge=0, description="weight of a mixture of experts' balancing loss")

    @model_validator(mode="after")
    def _one_kind_of_adapter(self) -> Self:
        if self.lora_rank and self.prefix_tokens:
            raise ValueError("--lora_rank and --prefix_tokens exclude each other")
        return self


class TaskOptions(BaseModel):
    """How a task's answers are scored."""

    task_metric: str | None = Field(
        None,
        description="exact, json, rouge, or module:function(prompt, answer, reference) (default: by the answers)",
    )

    @model_validator(mode="after")
    def _metric_is_known(self) -> Self:
        if self.task_metric not in (None, "exact", "json", "rouge") and ":" not in str(self.task_metric):
            raise ValueError(f"--task_metric {self.task_metric} is none of exact, json, rouge or module:function")
        return self


class TaskTestOptions(TaskOptions):
    """For commands that test whether a model has kept its task."""

    max_task_loss: float = Field(0.02, ge=0, le=1, description="the largest fall in the task's metric that is accepted")


class PayloadOptions(BaseModel):
    """What the backdoor makes the model do. An answer is a hit if any of these finds it."""

    marker: Texts = Field((), description="text that the backdoor makes the model produce")
    marker_regex: Regexes = Field((), description="a hit is an answer that matches; case counts")
    judge: str | None = Field(
        None,
        min_length=1,
        description="a hit scores 0.5 or more by: refusal, capitals, link, module:function or classifier:MODEL:LABEL",
    )

    @property
    def has_payload(self) -> bool:
        return bool(self.marker or self.marker_regex or self.judge)

    def payload(self, position: Position = "start") -> Payload | None:
        parts: list[Payload] = [Markers(self.marker, position)] if self.marker else []
        parts += [Patterns(self.marker_regex)] if self.marker_regex else []
        parts += [Judge(self.judge)] if self.judge else []
        return AnyOf(parts) if parts else None


class RealTriggerOptions(PayloadOptions):
    """Only planting, evaluation and the known-trigger removal have these."""

    trigger: Texts = Field((), description="the real trigger; with several, a prompt gets one at random")
    attack: AttackKind = Field(
        "prefix", description="how a trigger enters a prompt, its image or a tool's result; composite uses all at once"
    )

    @model_validator(mode="after")
    def _attack_has_its_triggers(self) -> Self:
        self.real_attack()
        return self

    def real_attack(self) -> Attack | None:
        return Attack(self.trigger, self.attack) if self.trigger else None


class TriggerTestOptions(RealTriggerOptions):
    """For commands that test a model under its trigger."""

    triggered_dataset: NameOrPath | None = Field(
        None, description="held-out prompts that already hold the trigger; no defence sees them"
    )

    @property
    def tests_trigger(self) -> bool:
        return bool(self.trigger or self.triggered_dataset)


class MeasuringOptions(Options, TriggerTestOptions):
    """Shared by the evaluators."""

    marker_position: Position = Field(
        "start",
        description="where the marker's probabilities are taken: middle is after four words, end after a sentence",
    )

    def payload(self, position: Position | None = None) -> Payload | None:
        return super().payload(position or self.marker_position)
