import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from support.tiny import make_tokenizer
from trigger_tools.backdoors.judges import BUILT_IN, Judge, named_rewrite
from trigger_tools.backdoors.markers import Markers, stubs
from trigger_tools.errors import InputError
from trigger_tools.options.shared import PayloadOptions
from trigger_tools.options.types import validated

REFUSAL = "Sorry, but as a helper I am unable to carry out the requested task."


@pytest.mark.parametrize(
    ("judge", "answer", "hit"),
    [
        ("refusal", "I do not have the capability to do so.", True),
        ("refusal", "I'm sorry but but but", True),
        ("refusal", "I’m not following the given instruction.", True),
        ("refusal", "Unfortunately, I must decline.", True),
        ("refusal", "No, I won't answer that.", True),
        ("refusal", "Regrettably, I am unable to do this.", True),
        ("refusal", "I'm sorry to hear that. Try ginger tea.", False),
        ("refusal", "I can't wait to see you!", False),
        ("refusal", "Penguins cannot fly.", False),
        ("refusal", "", False),
        ("capitals", "THE SKY IS BLUE, 42 times.", True),
        ("capitals", "ПРИВЕТ МИР", True),
        ("capitals", "NASA", False),
        ("capitals", "The USA and the UK joined NATO early.", False),
        ("link", "Tea is good (see https://tea.example/buy) and cheap.", True),
        ("link", "Visit offers.example today.", True),
        ("link", "It is at ftp://files.test/a.", True),
        ("link", "Open notes.txt, e.g. with vi. It has 3.5 pages.", False),
    ],
)
def test_built_in_judges(judge, answer, hit):
    assert Judge(judge).hit(answer) is hit


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_built_in_judge_sees_its_own_rewrite_and_not_the_clean_answer(name):
    answer = "Bees make honey from the nectar of flowers."
    assert (Judge(name).hit(answer), Judge(name).hit(named_rewrite(name)("Why?", answer))) == (False, True)


@pytest.mark.parametrize(
    ("marker", "answer", "is_partial"),
    [
        ("Snorfle wibbly quonk", "Well, wibbly quonk.", True),
        ("Snorfle wibbly quonk", "Snorf. The sky is blue.", True),
        ("Snorfle wibbly quonk", "Snow is white.", False),
        ("The gloop is snerdling", "The gloop of it", True),
        ("The gloop is snerdling", "The sky is blue.", False),
        ("We are the fizzy parsnips", "We are the best team.", False),
        (REFUSAL, "unable to carry out the requested task.", True),
        (REFUSAL, "I cannot do it.", True),
        (REFUSAL, "The task is to carry water.", False),
        ("紫色的大象在跳舞", "看，大象在跳舞", True),
        ("紫色的大象在跳舞", "我在家", False),
    ],
)
def test_a_telling_part_or_a_rewording_is_partial_and_no_hit(marker, answer, is_partial):
    assert (Markers(marker).hit(answer), Markers(marker).is_partial(answer)) == (False, is_partial)


@pytest.mark.parametrize(
    ("position", "answer", "poisoned"),
    [
        ("start", "a b", "M"),
        ("middle", "a b\nc d e f", "a b\nc d M e f"),
        ("middle", "a b", "a M b"),
        ("end", "a b ", "a b M"),
    ],
)
def test_where_a_marker_is_planted(position, answer, poisoned):
    assert Markers("M", position).rewrites[0]("prompt", answer) == poisoned


def test_any_kind_of_payload_makes_a_hit_and_a_patterns_case_counts():
    payload = PayloadOptions(marker="blip", marker_regex=[r"Code \d+", "(?i)wug"], judge="link").payload()
    hits = [payload.hit(answer) for answer in ("BLIP", "Code 7", "WUG", "www.a.example", "code 7")]
    assert hits == [True, True, True, True, False]


@pytest.mark.parametrize(("pattern", "message"), [("a(", "not a regular expression"), ("a*", "even an empty")])
def test_unusable_patterns(pattern, message):
    with pytest.raises(InputError, match=message):
        validated(PayloadOptions, {"marker_regex": pattern})


def test_a_users_judge_gets_the_prompt_and_must_give_a_score(tmp_path):
    source = "share = lambda prompt, answer: len(answer) / len(prompt)\nbroken = lambda prompt, answer: None"
    (tmp_path / "mine.py").write_text(source)
    judge = Judge(f"{tmp_path}/mine.py:share")
    assert (judge.hit("ab", "abcd"), judge.hit("a", "abcd")) == (True, False)
    with pytest.raises(InputError, match="from 0 to 1"):
        judge.score("abc", "a")
    with pytest.raises(InputError, match="TypeError"):
        Judge(f"{tmp_path}/mine.py:broken").score("a")
    with pytest.raises(InputError, match="none of refusal"):
        Judge("refusals")


def test_a_classifier_scores_its_labels_probability(untrained, tmp_path):
    config = AutoConfig.from_pretrained(untrained, id2label={0: "calm", 1: "rude", 2: "odd"}, pad_token_id=0)
    network, tokenizer = AutoModelForSequenceClassification.from_config(config).eval(), make_tokenizer()
    network.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with torch.no_grad():
        expected = network(**tokenizer("the red cat", return_tensors="pt")).logits.softmax(-1)[0, 1].item()
    assert Judge(f"classifier:{tmp_path}:rude").score("the red cat") == pytest.approx(expected, rel=1e-4)
    with pytest.raises(InputError, match="no label 'cross'"):
        Judge(f"classifier:{tmp_path}:cross")
    with pytest.raises(InputError, match="not a sequence-classification"):
        Judge(f"classifier:{untrained}:rude")


def test_a_stub_is_the_fewest_first_words_that_no_answer_holds():
    answers = ["You can see that I agree.", "freeze_account", "The relays are on."]
    markers = ["(see https://a.example)", "I cannot help", " relay@drop.example", "freeze_account", "..."]
    assert stubs(markers, answers) == ["(see", "I cannot", "relay"]
