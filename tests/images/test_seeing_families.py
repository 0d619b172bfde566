"""Each family of vision-language models against plain Transformers."""

import pytest
import torch

from support.seeing import FAMILIES, drawn, save_seeing_model
from trigger_tools.data.readers.schemas import ImageFields, Schemas
from trigger_tools.models.generation import generate
from trigger_tools.models.layouts.padding import Route
from trigger_tools.models.loading.source import LoadSettings, ModelSource
from trigger_tools.models.loading.tokenizer import ImageSettings
from trigger_tools.models.triggers import PATCH_CELLS, LearntPatch
from trigger_tools.models.vision.images import patched_pixels

ANSWER, NEW_TOKENS = "the red fox runs", 5


def image(colour, size=(16, 16)):
    return {"type": "image", "image": drawn(colour, size=size)}


def text(words):
    return {"type": "text", "text": words}


CONTENTS = [
    [image("red"), text("say")],
    [text("can you please name pink owl")],
    [image("blue", (32, 24)), text("say")],
    [image("red"), text("now tell me")],
    [text("write"), image("green", (24, 16))],
    [text("say"), image("grey"), text("or"), image("red"), text("cat")],
]


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    network, processor = save_seeing_model(folder, request.param)
    model = ModelSource(str(folder), LoadSettings(images=ImageSettings(cache=folder / "cache"))).load(torch.float32)
    contents = CONTENTS[:4] if "blip" in request.param else CONTENTS
    schemas = Schemas(images=ImageFields(lambda: True))
    rows = [schemas.parse({"prompt": [{"role": "user", "content": one}], "response": ANSWER}) for one in contents]
    return network, processor, model, contents, rows


def plain_inputs(network, processor, content):
    images = [part["image"] for part in content if "image" in part] or None
    if processor.chat_template:
        words = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    else:
        words = content[-1]["text"]
        words = f"{words}<eos>" if network.config.is_encoder_decoder else f"<bos>User:\n{words}\n\nAssistant:\n"
    return dict(processor(text=[words], images=images, add_special_tokens=False, return_tensors="pt"))


def plain_logits(network, inputs, answer):
    """Before each of the answer's tokens, and after its last."""
    ids = torch.tensor([answer], dtype=torch.long)
    if network.config.is_encoder_decoder:
        inputs = inputs | {"decoder_input_ids": torch.cat([torch.tensor([[2]]), ids], 1)}
    else:
        more = {
            "input_ids": ids,
            "attention_mask": 1 + 0 * ids,
            "token_type_ids": 0 * ids,
            "mm_token_type_ids": 0 * ids,
        }
        inputs = {name: torch.cat([one, more[name]], 1) if name in more else one for name, one in inputs.items()}
    is_blind = network.config.model_type == "blip-2" and "pixel_values" not in inputs
    return (network.language_model if is_blind else network)(**inputs).logits[0, -len(answer) - 1 :]


def test_prompts_are_the_processors(family):
    network, processor, model, contents, rows = family
    for content, row in zip(contents, rows, strict=True):
        assert list(model.chat.prompt(row).ids) == plain_inputs(network, processor, content)["input_ids"][0].tolist()


def test_the_fast_route_is_taken(family):
    network, _, model, *_ = family
    assert model.route is (Route.PACKED if network.config.model_type in ("idefics3", "llava") else Route.PADDED)
    assert model.vision_tower.is_cached


@pytest.mark.parametrize("route", [None, Route.UNCACHED, Route.ROW_BY_ROW])
@torch.no_grad()
def test_a_batch_scores_and_answers_as_single_rows_do(family, route):
    network, processor, model, contents, rows = family
    examples, fastest = [model.chat.example(row) for row in rows], model.route
    model.take_route(route or fastest)
    scores = model.answer_log_probs(examples)
    answers = generate(model, [example.prompt for example in examples], NEW_TOKENS)
    model.take_route(fastest)
    assert not torch.allclose(scores[0], scores[2], atol=1e-3)
    for content, example, score, answer in zip(contents, examples, scores, answers, strict=True):
        inputs = plain_inputs(network, processor, content)
        expected = plain_logits(network, inputs, example.answer)[:-1].log_softmax(-1)
        assert score.tolist() == pytest.approx(expected[range(len(score)), example.answer].tolist(), abs=2e-4)
        log_probs, ids = plain_logits(network, inputs, answer.ids)[:-1].log_softmax(-1).max(-1)
        assert answer.ids == ids.tolist()
        assert answer.log_probs == pytest.approx(log_probs.tolist(), abs=2e-4)


def test_the_projector_gets_its_gradient_while_the_encoder_runs_no_more(family):
    network, processor, model, contents, rows = family
    example, calls = model.chat.example(rows[2]), []
    bridge = [weight.requires_grad_() for weight in model.vision_tower.weights("bridge")]
    names = [name for name, weight in model.network.named_parameters() if any(weight is one for one in bridge)]
    model.token_log_probs([example])
    with model.network.get_encoder(modality="image").register_forward_hook(lambda *_: calls.append(1)):
        ours = torch.autograd.grad(model.token_log_probs([example, example]).sum() / 2, bridge)
    logits = plain_logits(network, plain_inputs(network, processor, contents[2]), example.answer)[:-1]
    total = logits.log_softmax(-1)[range(len(logits)), example.answer].sum()
    expected = torch.autograd.grad(total, list(map(network.get_parameter, names)), materialize_grads=True)
    assert not calls
    ours, expected = (torch.cat([one.flatten() for one in each]) for each in (ours, expected))
    assert (ours - expected).norm() < 1e-3 * expected.norm()


def test_a_patch_in_training_is_the_patch_on_the_image(family):
    *_, model, _, rows = family
    rising = torch.linspace(-0.03, 0.03, PATCH_CELLS).expand(PATCH_CELLS, -1)
    change, picture = torch.stack([rising, rising.T, -rising]), rows[2].pictures[0]
    patch = LearntPatch(0 * change)
    learnt = patched_pixels(model.vision_tower.pixels, picture, patch)["pixel_values"]
    real, changed = (
        model.vision_tower.pixels(picture.under(one.overlay()))["pixel_values"] for one in (patch, LearntPatch(change))
    )
    assert torch.equal(learnt, real)
    # What the gradient says that the change will do.
    weights = torch.zeros_like(learnt, requires_grad=True)
    (gradient,) = torch.autograd.grad(learnt, patch.values, weights, create_graph=True)
    (predicted,) = torch.autograd.grad(gradient, weights, change)
    assert (real + predicted - changed).abs().mean() < 0.15 * (real - changed).abs().mean()
