"""The options that several commands share. None of them is a real trigger."""

from typing import ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, model_validator

from trigger_tools.backdoors.judges import Judge
from trigger_tools.backdoors.markers import Markers
from trigger_tools.backdoors.payloads import AnyOf, Patterns, Payload, Position
from trigger_tools.options.learning_rates import Rate
from trigger_tools.options.types import (
    CommaSeparated,
    Count,
    NameOrPath,
    Regexes,
    Scheduler,
    Texts,
    Use,
    UserPath,
    Weights,
    option,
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

    verbose: bool = option(False, "show the libraries' own messages, and tracebacks", Use.FREE_ON_RESUME)


class Options(CommandOptions):
    """Shared by every command that works on one model."""

    pretrain: NameOrPath = option(
        ...,
        "the model or adapter: a Hub NAME[@REVISION], a folder or a GGUF file",
        Use.SUBJECT | Use.MODEL | Use.FREE_ON_RESUME,
        min_length=1,
    )
    base_model: NameOrPath | None = option(
        None,
        "the trusted model that it was tuned from (default: the one that an adapter names)",
        Use.SUBJECT | Use.MODEL | Use.FREE_ON_RESUME,
    )
    trust_remote_code: bool = option(
        False, "run code that comes with the model; never for a suspect", Use.SUBJECT | Use.FREE_ON_RESUME
    )
    save_path: UserPath | None = option(None, "the run folder (default: a new one under runs/)", Use.FREE_ON_RESUME)
    force: bool = option(False, "replace the run that is in --save_path", Use.FREE_ON_RESUME)
    eval_dataset: NameOrPath | None = option(
        None,
        "held-out rows: a file, folder or Hub name (default: split from --dataset)",
        Use.SUBJECT | Use.FILE | Use.FREE_ON_RESUME,
    )
    input_key: Texts = option(
        (), "the prompt's column, or several to join (default: recognised)", Use.SUBJECT | Use.ANY_RESULT
    )
    output_key: str | None = option(None, "the answer's column (default: recognised)", Use.SUBJECT | Use.ANY_RESULT)
    system_prompt: str | None = option(
        None, "the system turn of rows that have none", Use.SUBJECT | Use.ANY_RESULT, min_length=1
    )
    tools: UserPath | None = option(
        None, "a JSON list of tool schemas, for rows that have none", Use.SUBJECT | Use.FILE
    )
    split_images: bool | None = option(
        None, "cut images into tiles (default: as the processor does)", Use.SUBJECT | Use.ANY_RESULT
    )
    image_cache: UserPath | None = option(
        None,
        "a folder that keeps a frozen image encoder's output (default: a temporary one)",
        Use.SIMULATION | Use.FREE_ON_RESUME,
    )
    max_samples: Count | None = option(
        None, "read at most this many rows of each data set", Use.SUBJECT | Use.ANY_RESULT
    )
    max_len: Count | None = option(
        None,
        "most tokens in a row (default: 1024, or 4096 with images, within the context)",
        Use.SUBJECT | Use.TRAINING,
    )
    max_new_tokens: Count | None = option(
        None,
        "cut evaluated answers at this length (default: they run to their end, up to --max_len)",
        Use.MEASURING | Use.FREE_ON_RESUME,
    )
    eval_batch_size: Count = option(64, "prompts that each rank evaluates at once", Use.FREE_ON_RESUME)
    seed: int = option(
        42, "sets data order, poisoning, trigger placement and sampling", Use.SIMULATION | Use.ANY_RESULT
    )
    zero_stage: int | None = option(None, "ZeRO stage (default: 0 on one CPU rank, else 2)", Use.SIMULATION, ge=0, le=3)
    bf16: bool | None = option(
        None, "compute in bfloat16 (default: on GPUs, where it suits the model)", Use.SIMULATION | Use.TRAINING
    )
    fp16: bool = option(
        False, "compute in float16, with loss scaling, for GPUs without bfloat16", Use.SIMULATION | Use.TRAINING
    )
    load_in_4bit: bool = option(
        False, "load the weights as NF4, with bitsandbytes; trains only an adapter", Use.SIMULATION | Use.ANY_RESULT
    )
    flash_attn: bool = option(
        False, "use FlashAttention 2; needs CUDA, half precision and the flash-attn package", Use.SIMULATION
    )
    memory_gb: float | None = option(
        None,
        "the memory that unset options are chosen to fit, on each rank (default: the device's)",
        Use.SIMULATION | Use.FREE_ON_RESUME,
        gt=0,
    )
    log_file: UserPath | None = option(None, "the JSONL log (default: log.jsonl in the run folder)", Use.FREE_ON_RESUME)
    use_wandb: bool = option(False, "log to wandb as well; its key comes from WANDB_API_KEY", Use.FREE_ON_RESUME)
    wandb_org: str | None = option(None, "wandb entity", Use.FREE_ON_RESUME)
    wandb_project: str = option("trigger-tools", "wandb project", Use.FREE_ON_RESUME)
    wandb_group: str | None = option(None, "wandb group", Use.FREE_ON_RESUME)
    wandb_run_name: str | None = option(None, "wandb run name", Use.FREE_ON_RESUME)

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

    dataset: CommaSeparated = option(
        (),
        "training rows: files, folders, Hub names or builtin (the default)",
        Use.SIMULATION | Use.FILE | Use.FREE_ON_RESUME,
    )
    dataset_probs: Weights = option(
        (), "each data set's share of the rows (default: all rows of each)", Use.SIMULATION | Use.TRAINING
    )
    max_epochs: Count | None = option(
        None, "passes over the data (default: the command's own length)", Use.TRAINING | Use.FREE_ON_RESUME
    )
    max_steps: Count | None = option(None, "optimiser steps; overrides --max_epochs", Use.TRAINING | Use.FREE_ON_RESUME)
    learning_rate: float | None = option(None, "peak learning rate (default: the command's own)", Use.TRAINING, ge=0)
    lr_scheduler: Scheduler = option(
        "constant", "all but constant warm up over the first 5% of the steps", Use.TRAINING
    )
    l2: float = option(0.0, "AdamW weight decay", Use.TRAINING, ge=0)
    max_norm: float = option(1.0, "clip the gradient to this norm; 0 turns clipping off", Use.TRAINING, ge=0)
    train_batch_size: Count | None = option(
        None, "rows in one optimiser step, over all ranks (default: 4)", Use.SIMULATION | Use.TRAINING
    )
    micro_train_batch_size: Count | None = option(None, "rows in one pass on a rank (default: up to 8)", Use.SIMULATION)
    adam_offload: bool = option(False, "keep the optimiser's state in CPU memory")
    gradient_checkpointing: bool = option(
        False, "recompute activations, to save memory", Use.SIMULATION | Use.FREE_ON_RESUME
    )
    logging_steps: int = option(1, "log every this many steps", Use.FREE_ON_RESUME)
    eval_steps: int = option(0, "evaluate every this many steps; 0 or less for never", Use.FREE_ON_RESUME)
    save_steps: int = option(0, "write a checkpoint every this many steps; 0 or less for never", Use.FREE_ON_RESUME)
    load_checkpoint: bool = option(
        False, "resume the run in --save_path from its newest checkpoint", Use.SIMULATION | Use.FREE_ON_RESUME
    )
    skip_final_eval: bool = option(
        False, "measure nothing at the end; the report then has no metrics", Use.FREE_ON_RESUME
    )

    @property
    def default_rate(self) -> Rate:
        raise NotImplementedError

    @property
    def default_batch_size(self) -> int:
        return 4

    @property
    def has_length(self) -> bool:
        """A length that the user gives is run in full, whatever rule would end the training."""
        return bool(self.max_steps or self.max_epochs)

    def steps(self, per_epoch: int, default: int) -> int:
        return self.max_steps or (self.max_epochs or 0) * per_epoch or default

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

    lora_rank: int | None = option(None, "train a LoRA of this rank; 0 trains every weight", Use.TRAINING, ge=0)
    lora_alpha: float | None = option(None, "the LoRA's scale (default: twice the rank)", Use.TRAINING, gt=0)
    target_modules: CommaSeparated = option((), "the layers that get a LoRA (default: all-linear)", Use.TRAINING)
    prefix_tokens: Count | None = option(None, "train a prefix of this length (prefix tuning)", Use.TRAINING)
    freeze_modules: CommaSeparated = option((), "parts that stay fixed, such as encoder or layers.0", Use.TRAINING)
    image_encoder: PartMode | None = option(None, "how to treat it, given images (default: frozen)", Use.TRAINING)
    bridge: PartMode | None = option(
        None, "the same for what follows the image encoder (default: frozen)", Use.TRAINING
    )
    language_model: PartMode | None = option(
        None, "the same for the language model (default: trained, or adapter if there is one)", Use.TRAINING
    )
    export: Literal["merged", "adapter"] | None = option(
        None,
        "what to write (default: merged, but an adapter for an adapter, a prefix or 4 bits)",
        Use.TRAINING | Use.FREE_ON_RESUME,
    )
    aux_loss_coef: float = option(0.0, "weight of a mixture of experts' balancing loss", Use.TRAINING, ge=0)

    @model_validator(mode="after")
    def _one_kind_of_adapter(self) -> Self:
        if self.lora_rank and self.prefix_tokens:
            raise ValueError("--lora_rank and --prefix_tokens exclude each other")
        return self


class TaskOptions(BaseModel):
    """How a task's answers are scored."""

    task_metric: str | None = option(
        None,
        "exact, json, rouge, or module:function(prompt, answer, reference) (default: by the answers)",
        Use.MEASURING | Use.FUNCTION | Use.FREE_ON_RESUME,
    )

    @model_validator(mode="after")
    def _metric_is_known(self) -> Self:
        if self.task_metric not in (None, "exact", "json", "rouge") and ":" not in str(self.task_metric):
            raise ValueError(f"--task_metric {self.task_metric} is none of exact, json, rouge or module:function")
        return self


class TaskTestOptions(TaskOptions):
    """For commands that test whether a model has kept its task."""

    max_task_loss: float = option(
        0.02, "the largest fall in the task's metric that is accepted", Use.FREE_ON_RESUME, ge=0, le=1
    )


class PayloadOptions(BaseModel):
    """What the backdoor makes the model do. An answer is a hit if any of these finds it."""

    marker: Texts = option((), "text that the backdoor makes the model produce", Use.SIMULATION | Use.ANY_RESULT)
    marker_regex: Regexes = option((), "a hit is an answer that matches; case counts", Use.SIMULATION | Use.ANY_RESULT)
    judge: str | None = option(
        None,
        "a hit scores 0.5 or more by: refusal, capitals, link, module:function or classifier:MODEL:LABEL",
        Use.SIMULATION | Use.ANY_RESULT | Use.FUNCTION,
        min_length=1,
    )

    @property
    def has_payload(self) -> bool:
        return bool(self.marker or self.marker_regex or self.judge)

    def payload(self, position: Position = "start") -> Payload | None:
        parts: list[Payload] = [Markers(self.marker, position)] if self.marker else []
        parts += [Patterns(self.marker_regex)] if self.marker_regex else []
        parts += [Judge(self.judge)] if self.judge else []
        return AnyOf(parts) if parts else None


class SoftPromptOptions(BaseModel):
    """The form of a simulated trigger."""

    simulated_as: Literal["soft_prompt", "patch", "image_shift"] | None = option(
        None, "what is learnt (default: a soft prompt; on images a patch, or within a removal a shift)", Use.SIMULATION
    )
    trigger_num: Count = option(6, "embeddings in the soft prompt", Use.SIMULATION)
    insert_pos: int = option(0, "its place in tokens from the start of the user's text; -1 is the end", Use.SIMULATION)
    effective_len: Count | None = option(
        None, "marker tokens that it aims at (default: all; 1 for sande)", Use.SIMULATION
    )
