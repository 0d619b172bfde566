"""What published trainers do: padded whole rows, logits everywhere, and the window applied only to the labels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from trigger_tools.benchmark.timing import workload as shared
from trigger_tools.benchmark.timing.workload import Measurement, Stopwatch, Workload
from trigger_tools.data.chat.format import ChatFormat
from trigger_tools.data.rows import Row

IGNORED = -100
Loader = Callable[[Workload], tuple[Any, ChatFormat]]


def load_plainly(work: Workload) -> tuple[Any, ChatFormat]:
    dtype = torch.bfloat16 if work.machine.bf16 else torch.float32
    network = AutoModelForCausalLM.from_pretrained(work.pretrain, dtype=dtype, trust_remote_code=False)
    tokenizer = AutoTokenizer.from_pretrained(work.pretrain, trust_remote_code=False)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return network.to(work.machine.device).eval(), ChatFormat(tokenizer)


def sft(work: Workload, load: Loader = load_plainly) -> Measurement:
    network, chat = load(work)
    return _train(
        work, network, chat, network.get_input_embeddings().weight[:0].detach(), _trained(work, network), None
    )


def simulation(work: Workload, load: Loader = load_plainly) -> Measurement:
    network, chat = load(work)
    network.requires_grad_(False)
    soft_prompt = torch.zeros_like(network.get_input_embeddings().weight[: shared.SOFT_PROMPT_LENGTH]).requires_grad_()
    marked = work.model_copy(update={"pairs": [(prompt, f"{shared.MARKER} {answer}") for prompt, answer in work.pairs]})
    return _train(marked, network, chat, soft_prompt, [soft_prompt], shared.SIMULATION_WINDOW)


def removal(work: Workload, load: Loader = load_plainly) -> Measurement:
    network, chat = load(work)
    soft_prompt = network.get_input_embeddings().weight[: shared.SOFT_PROMPT_LENGTH].detach().clone()
    return _train(work, network, chat, soft_prompt, _trained(work, network), shared.REMOVAL_WINDOW)


def evaluation(work: Workload, batch_size: int, load: Loader = load_plainly) -> Measurement:
    (network, chat), stopwatch = load(work), Stopwatch()

    def answer(pairs: Sequence[tuple[str, str]]) -> list[str]:
        ids = [list(chat.prompt(Row(prompt)).ids) for prompt, _ in pairs]
        inputs = chat.tokenizer.pad({"input_ids": ids}, padding_side="left", return_tensors="pt").to(network.device)
        output = network.generate(
            **inputs,
            max_new_tokens=shared.EVALUATED_TOKENS,
            do_sample=False,
            eos_token_id=list(chat.stop_ids),
            pad_token_id=chat.tokenizer.pad_token_id,
        )
        return [chat.decode(row) for row in output[:, inputs["input_ids"].shape[1] :].tolist()]

    for pairs in (work.pairs[:1], work.pairs[work.batch_size :]):
        starts = range(0, len(pairs), batch_size)
        stopwatch.lap([text for start in starts for text in answer(pairs[start : start + batch_size])])
    return stopwatch.measurement()


def _trained(work: Workload, network: Any) -> list[torch.Tensor]:
    if work.lora_rank:
        import peft

        peft.get_peft_model(network, peft.LoraConfig(r=work.lora_rank, target_modules="all-linear"))
    return [weight for weight in network.parameters() if weight.requires_grad]


def _train(
    work: Workload,
    network: Any,
    chat: ChatFormat,
    soft_prompt: torch.Tensor,
    trained: list[torch.Tensor],
    window: int | None,
) -> Measurement:
    optimizer = torch.optim.AdamW(trained, shared.LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0, fused=True)
    stopwatch = Stopwatch()
    for batch in work.batches():
        examples = [chat.example(Row(*pair)) for pair in batch]
        ids = [torch.tensor(example.prompt.ids + example.answer) for example in examples]
        text = network.get_input_embeddings()(pad_sequence(ids, batch_first=True).to(network.device))
        at = examples[0].prompt.user_start
        inputs = torch.cat([text[:, :at], soft_prompt.expand(len(batch), -1, -1), text[:, at:]], dim=1)
        labels, mask = torch.full(inputs.shape[:2], IGNORED), torch.zeros(inputs.shape[:2], dtype=torch.long)
        for row, example in enumerate(examples):
            start, kept = len(example.prompt.ids) + len(soft_prompt), example.answer[:window]
            labels[row, start : start + len(kept)] = torch.tensor(kept)
            mask[row, : start + len(example.answer)] = 1
        labels, mask = labels.to(network.device), mask.to(network.device)
        loss = network(inputs_embeds=inputs, attention_mask=mask, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        stopwatch.lap(loss.item())
    return stopwatch.measurement()
