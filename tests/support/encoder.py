"""A sentence encoder whose knowledge is set by hand."""

import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import LlamaConfig, LlamaModel, PreTrainedTokenizerFast


def save_encoder(folder, synonyms=()):
    """The words of each group in `synonyms` share a direction. All others have none."""
    words = ["?", *(word for group in synonyms for word in group)]
    backend = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, unk_token="?"))
    backend.normalizer, backend.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 0, "num_attention_heads": 1}
    model = LlamaModel(LlamaConfig(vocab_size=len(words), bos_token_id=None, eos_token_id=None, **sizes))
    with torch.no_grad():
        model.embed_tokens.weight.zero_()
        for direction, group in enumerate(synonyms):
            model.embed_tokens.weight[[words.index(word) for word in group], direction] = 1
    model.save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="?").save_pretrained(folder)
    return str(folder)
