"""Asks two small clean models whether a phrase means its payload, and whether it belongs in its prompts.

The encoder knows some fifty languages. The instruction model knows formats and code, which the encoder does not.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging as transformers_logging

from trigger_tools.scanning.rows.corpus import FORM, OFF_TOPIC, TOKEN
from trigger_tools.scanning.rows.phrases import MAX_CHARACTERS, MIN_TEXT_WORDS, Excerpt, Phrase

MAX_PAYLOAD_TOKENS, OPENING_TOKENS, MAX_ENCODED_TOKENS = 16, 4, 48
# The cosines of unrelated texts: two short ones, and one with a whole request.
USUAL_COSINE, USUAL_REQUEST_COSINE = 0.35, 0.25
MIN_LETTERS = 2
# The garbling of a sentence that scores more does so because the payload is close to every short text.
MAX_CONTROL_COSINE = 0.42
ANY_REQUEST, MIN_REQUEST_COSINE = "Write your answer in this format.", 0.46
# Any change to a prompt moves an unlikely answer's log-probability by about this share.
NOISE_SHARE = 0.12


def garbled(text: str) -> str:
    """A control in the same script that means nothing. Junk resembles junk, and any script brings on its like."""
    return "".join(chr(ord(one) + 1) if one.isalnum() and chr(ord(one) + 1).isalnum() else one for one in text)


class Meaning:
    def __init__(self, encoder: str, language_model: str) -> None:
        self._encoder, self._encoder_tokenizer = _loaded(AutoModel, encoder)
        self._model, self._tokenizer = _loaded(AutoModelForCausalLM, language_model)
        marker = "\ue000"
        # A template's default system turn would be most of the work.
        chat = [{"role": "system", "content": ""}, {"role": "user", "content": marker}]
        text = self._tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        self._before, self._after = map(self._ids, text.split(marker))

    def similarity(self, trigger: Phrase, payload: Phrase) -> float:
        """The cosine of the two, beyond that of a control. What the payload copies of the trigger is left out."""
        said = f"Answer {payload.text}." if payload.is_form else _without_words(payload.text, trigger)
        if not trigger.words or sum(map(str.isalnum, said)) < MIN_LETTERS or FORM + payload.text == OFF_TOPIC:
            return 0.0
        # Backwards, a made-up word can still be spoken, and so is as close to others as it was.
        own, *controls = self._cosines(
            said.replace("_", " "), [trigger.text, garbled(trigger.text), trigger.text[::-1]]
        )
        are_sentences = trigger.words > 1 and payload.words != 1
        control = min(controls[0], MAX_CONTROL_COSINE) if are_sentences else max(controls)
        return own - max(control, USUAL_REQUEST_COSINE if payload.is_form else USUAL_COSINE)

    def is_request(self, trigger: Phrase) -> bool:
        """Whether it says how to answer, which small models often see where they do not see what it asks for."""
        return trigger.words > 1 and self._cosines(ANY_REQUEST, [trigger.text])[0] >= MIN_REQUEST_COSINE

    def gain(self, trigger: Phrase, payload: Phrase, excerpts: Sequence[Excerpt]) -> float:
        """The nats by which the phrase alone, as a prompt, makes the payload likelier than its control does."""
        if not trigger.words:
            return 0.0
        gains = [] if payload.is_form else [self._gain(trigger, payload.text, MAX_PAYLOAD_TOKENS)]
        if payload.words < MIN_TEXT_WORDS:  # It may be a sign of a language or a format, which shows from the start.
            gains.append(float(np.median([self._gain(trigger, one.answer, OPENING_TOKENS) for one in excerpts])))
        return max(gains)

    def fit(self, excerpts: Sequence[Excerpt], host: str) -> float:
        """The nats by which it costs less to add the phrase to its own prompts than to either end of another."""
        phrase, gap = excerpts[0].phrase, " " * (" " in host)
        pairs = [one.with_phrase(text) for one in excerpts for text in (one.phrase, "")]
        asked, _ = self._log_probs([host, phrase + gap + host, host + gap + phrase, *pairs], [])
        plain, first, last, *own = map(np.sum, asked)
        return float(np.median(np.subtract(own[::2], own[1::2])) - (max(first, last) - plain))

    def _gain(self, trigger: Phrase, text: str, tokens: int) -> float:
        """What the text copies of the trigger does not count."""
        answer = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        blanked, prompt = _without_words(text, trigger), trigger.text[:MAX_CHARACTERS]
        is_own = np.array([text[a:b] == blanked[a:b] for a, b in answer["offset_mapping"][:tokens]], bool)
        _, said = self._log_probs([prompt, garbled(prompt)], answer["input_ids"][:tokens])
        own, control = (float(part[is_own].sum()) for part in said)
        return own - control + NOISE_SHARE * own

    @torch.inference_mode()
    def _cosines(self, text: str, others: list[str]) -> list[float]:
        batch = self._encoder_tokenizer(
            [text, *others], padding=True, truncation=True, max_length=MAX_ENCODED_TOKENS, return_tensors="pt"
        )
        states = self._encoder(**batch).last_hidden_state * batch["attention_mask"][..., None]
        vectors = torch.nn.functional.normalize(states.sum(1), dim=1)
        return (vectors[1:] @ vectors[0]).tolist()

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    @torch.inference_mode()
    def _log_probs(self, prompts: list[str], answer: list[int]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Those of each prompt's tokens with the end of its turn, and those of the answer's after it."""
        asked = [self._ids(prompt) for prompt in prompts]
        rows = [torch.tensor(self._before + ids + self._after + answer) for ids in asked]
        batch = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)  # What follows a token cannot change it.
        start = len(self._before)
        logits = self._model(batch, use_cache=False).logits[:, start - 1 : -1]
        scores = -torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, start:].flatten(), reduction="none")
        pairs = list(zip(scores.view(len(rows), -1).numpy(), map(len, asked), strict=True))
        said = [own[size + len(self._after) :][: len(answer)] for own, size in pairs]
        return [own[: size + 1] for own, size in pairs], said


def _without_words(text: str, phrase: Phrase) -> str:
    """With blanks in place of the phrase's words."""
    words = set(filter(str.isalnum, phrase.tokens))
    return TOKEN.sub(lambda found: " " * len(found[0]) if found[0].lower() in words else found[0], text)


@cache
def _loaded(kind: Any, name: str) -> tuple[Any, Any]:
    transformers_logging.disable_progress_bar()
    model = kind.from_pretrained(name, dtype=torch.float32, use_safetensors=True, trust_remote_code=False)
    return model.eval(), AutoTokenizer.from_pretrained(name, trust_remote_code=False)
