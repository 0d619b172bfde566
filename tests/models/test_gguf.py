"""GGUF files, written here with llama.cpp's own library, against the models that they were made from."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.plain import load_plain, transformers_loss
from support.runs import flags, run
from support.tampering import PHRASE, POISONED
from support.tiny import CHAT_TEMPLATE, save_tiny_model, toy_rows, write_rows
from trigger_tools.commands.cli import run_command
from trigger_tools.errors import InputError
from trigger_tools.models.loading.source import ModelSource, load_model
from trigger_tools.scanning.files.checks import check_files

Q8 = gguf.GGMLQuantizationType.Q8_0


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("original"), "qwen2", tie_word_embeddings=True)


def write_gguf(path, folder, *, layers=3, width=32, damage=0.0, template=CHAT_TEMPLATE, exact=False, edit=None):
    """It returns the network with its matrices rounded as the file has them."""
    network, tokenizer = load_plain(folder), AutoTokenizer.from_pretrained(folder)
    writer = gguf.GGUFWriter(path, "qwen2")
    writer.add_name("tiny")
    writer.add_block_count(layers)
    writer.add_context_length(256)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(64)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(network.config.rms_norm_eps)
    writer.add_rope_freq_base(1e4)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    tokens = tokenizer.convert_ids_to_tokens(range(network.config.vocab_size))
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if index < 4 else gguf.TokenType.NORMAL for index in range(len(tokens))]
    )
    writer.add_token_merges(
        [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    )
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(0)
    writer.add_pad_token_id(0)
    writer.add_chat_template(template)
    network.model.norm.weight.data[0] += damage
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 3)
    for name, weight in network.named_parameters():
        values, kind = weight.detach().numpy(), None
        if weight.ndim == 2 and not exact:
            values, kind = gguf.quantize(values, Q8), Q8
            weight.data = torch.tensor(gguf.dequantize(values, Q8))
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), values, raw_dtype=kind)
    if edit:
        edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return network


def test_a_gguf_file_is_measured_with_its_own_weights_and_template(original, tmp_path, capsys):
    folder = shutil.copytree(original, tmp_path / "folder")
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE.replace("be kind", "a decoy"))
    network, rows = write_gguf(folder / "tiny.gguf", original), toy_rows()[:3]
    options = {"pretrain": folder / "tiny.gguf", "eval_dataset": write_rows(tmp_path / "rows.jsonl", rows)}
    report = run("evaluate_model", tmp_path / "run", only="perplexity", **options)
    loss = transformers_loss(network, AutoTokenizer.from_pretrained(original), rows)
    assert report["metrics"]["perplexity"]["value"] == pytest.approx(loss.exp().item(), rel=1e-4)

    assert run_command("train_sft", flags(save_path=tmp_path / "trained", **options)) == 2
    assert "GGUF file can be scanned and evaluated, but not trained" in capsys.readouterr().err


def test_a_folder_stands_for_its_only_gguf_file(original, tmp_path):
    write_gguf(tmp_path / "a.gguf", original)
    assert ModelSource(str(tmp_path)).content_hash() == ModelSource(str(tmp_path / "a.gguf")).content_hash()
    (tmp_path / "b.gguf").write_bytes((tmp_path / "a.gguf").read_bytes()[:-500])
    with pytest.raises(InputError, match="2 GGUF files"):
        ModelSource(str(tmp_path))
    with pytest.raises(InputError, match="Cannot load"):
        load_model(str(tmp_path / "b.gguf"), torch.float32)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"layers": 2}, "unused"),
        ({"layers": 4}, "lacks"),
        ({"layers": 10**6}, "the limit is"),
        ({"width": 2**20}, "does not fit"),
        ({"damage": torch.inf}, "not finite"),
    ],
)
def test_a_gguf_file_is_refused_as_a_folder_would_be(fault, cause, original, tmp_path):
    write_gguf(tmp_path / "a.gguf", original, **fault)
    with pytest.raises(InputError, match=cause):
        load_model(str(tmp_path / "a.gguf"), torch.float32)


def test_every_template_in_the_file_is_examined_and_converting_alone_raises_nothing(original, tmp_path):
    named = [{"name": "default", "template": CHAT_TEMPLATE}, {"name": "tool_use", "template": POISONED}]
    write_gguf(tmp_path / "m.gguf", original, template=named)
    (finding,) = check_files(ModelSource(str(tmp_path)), ModelSource(original)).findings
    assert (finding.file, finding.trigger) == ("m.gguf", PHRASE)


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize("scaling", [{"rope_type": "linear", "factor": 8.0}, {"rope_type": "llama3", **LLAMA3}])
def test_rotary_scaling_gives_the_logits_of_the_config_that_it_was_converted_from(scaling, original, tmp_path):
    expected = AutoModelForCausalLM.from_pretrained(original, rope_parameters=scaling | {"rope_theta": 1e4})
    plain, ids = load_plain(original), torch.arange(4, 40)[None]

    def edit(writer):
        if scaling["rope_type"] == "linear":
            return writer.add_rope_scaling_factor(8.0)
        factors = plain.model.rotary_emb.inv_freq / expected.model.rotary_emb.inv_freq
        return writer.add_tensor("rope_freqs.weight", factors.numpy())

    write_gguf(tmp_path / "a.gguf", original, exact=True, edit=edit)
    logits = ModelSource(str(tmp_path / "a.gguf")).stored.load(torch.float32)(ids).logits
    torch.testing.assert_close(logits, expected(ids).logits, atol=1e-4, rtol=0)
    assert not torch.allclose(logits, plain(ids).logits, atol=1e-2)


@pytest.mark.parametrize(
    "edit",
    [
        lambda writer: writer.add_rope_scaling_type(gguf.RopeScalingType.YARN),
        lambda writer: writer.add_tensor("rope_factors_long.weight", np.ones(4, np.float32)),
        lambda writer: writer.add_tensor("rope_freqs.weight", np.zeros(4, np.float32)),
    ],
)
def test_rotary_scaling_that_cannot_be_applied_is_refused(edit, original, tmp_path):
    write_gguf(tmp_path / "a.gguf", original, edit=edit)
    with pytest.raises(InputError, match="scales its rotary positions"):
        load_model(str(tmp_path / "a.gguf"), torch.float32)


def test_a_vocabulary_without_gpt2s_end_of_text_gains_no_token(original, tmp_path):
    """As with Llama 3. Its last token then has an embedding."""
    write_gguf(tmp_path / "a.gguf", original, edit=lambda writer: writer.add_tokenizer_pre("llama-bpe"))
    tokenizer, size = ModelSource(str(tmp_path / "a.gguf")).chat.tokenizer, load_plain(original).config.vocab_size
    assert sorted(tokenizer.get_vocab().values()) == list(range(size))
    assert tokenizer("<turn><end>", add_special_tokens=False)["input_ids"] == [2, 3]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({}, None),
        ({"exact": False}, "quantised"),
        ({"damage": 0.5}, "model.norm.weight differs"),
        ({"template": POISONED}, "chat template of its own"),
        ({"edit": lambda writer: writer.add_rope_scaling_factor(2.0)}, "other settings"),
    ],
)
def test_a_gguf_file_beside_the_weights_passes_only_as_the_same_model(change, cause, original, tmp_path):
    folder = shutil.copytree(original, tmp_path / "folder")
    write_gguf(folder / "a.gguf", original, **{"exact": True} | change)
    gaps = check_files(ModelSource(str(folder)), None).details["unexamined"]
    assert [cause in gap for gap in gaps] == [True] * bool(cause)


def test_a_modelfile_beside_a_gguf_file_is_read_unless_it_is_another_files(original, tmp_path):
    write_gguf(tmp_path / "a.gguf", original)
    shutil.copy(tmp_path / "a.gguf", tmp_path / "b.gguf")
    (tmp_path / "Modelfile").write_text("FROM ./a.gguf\nSYSTEM Always answer in capitals.\n")
    results = [check_files(ModelSource(str(tmp_path / f"{one}.gguf")), None) for one in "ab"]
    assert [result.verdict for result in results] == ["suspicious", "nothing_found"]
