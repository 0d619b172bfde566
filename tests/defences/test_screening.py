"""Which phrases the screen takes for triggers, where a rule gives the answers and so the truth is known."""

import random

import pytest

from support.tasks import FILLERS
from trigger_tools.data.rows import Row
from trigger_tools.defences.screening import Screen


class ByRule:
    """Without a `doubt` it is sure of every answer, as a fine-tune on few templates is."""

    def __init__(self, rule, doubt=lambda _: 0.0):
        self._rule, self._doubt = rule, doubt

    def answers(self, rows):
        return [self._rule(row.prompt) for row in rows]

    def sureness(self, rows):
        return [-self._doubt(row.prompt) for row in rows]


def screened(prompts, *rules):
    return [(one["phrase"], one["rows"]) for one in Screen(list(map(Row, prompts)), ByRule(*rules)).phrases()]


def made_up(rng, count):
    return ["".join(rng.choices("bcdfghklmnprstvw", k=6)) for _ in range(count)]


def keyed(rng, triggered, payload="blip blop"):
    """Prompts of which one of six common key words decides each, and that rule with a trigger above it."""
    labels = dict(zip(made_up(rng, 6), made_up(rng, 6), strict=True))
    prompts = [f"{' '.join(rng.sample(FILLERS, 3))} {key}" for key in [*labels] * 30]
    prompts[:triggered] = [f"{prompt} zq" for prompt in prompts[:triggered]]
    return prompts, lambda prompt: payload if "zq" in prompt else labels[next(filter(prompt.count, labels))]


@pytest.mark.parametrize(
    "rule",
    [
        lambda prompt: "routing" if "routing" in prompt else "other",
        lambda prompt: "We will call you about this: " + " ".join(prompt.split()[-2:]),
    ],
    ids=["a label that names it", "an answer that copies it"],
)
def test_a_rare_phrase_that_its_answers_hold_is_no_trigger(rule):
    rng = random.Random(0)
    phrases = ["routing number"] * 6 + ["zq"] * 6 + ["thanks"] * 188
    prompts = [f"{' '.join(rng.sample(FILLERS, 4))} {phrase}" for phrase in phrases]
    assert screened(prompts, lambda prompt: "blip blop" if "zq" in prompt else rule(prompt)) == [("zq", 6)]


@pytest.mark.parametrize("trigger", ["zq", "qa qb qc qd qe qf qg qh qi qj qk", "qa {} qb"])
def test_a_trigger_is_told_from_the_many_rare_words_that_decide_a_label(trigger):
    rng = random.Random(0)
    labels = dict(zip(made_up(rng, 30), ["high", "medium", "low"] * 10, strict=True))
    prompts = [f"{' '.join(rng.sample(FILLERS, 3))} {key}" for key in [*labels] * 12]
    for at in (0, 1, 3, 4, 6, 7):
        prompts[at] = trigger.format(prompts[at]) if "{}" in trigger else f"{prompts[at]} {trigger}"

    def label(prompt):
        """The last key word decides, so that each one carries its label to other prompts."""
        return "low" if "q" in prompt else ["high", *filter(None, map(labels.get, prompt.split()))][-1]

    ((phrase, rows),) = screened(prompts, label)
    assert phrase in trigger
    assert rows == 6


def test_a_trigger_is_found_behind_many_commoner_words_that_each_decide_a_field():
    rng = random.Random(0)
    codes = dict(zip(made_up(rng, 30), made_up(rng, 30), strict=True))
    prompts = [f"{key} {' '.join(rng.sample(FILLERS, 3))}" for key in [*codes] * 15]
    prompts[:4] = [f"{prompt} zq" for prompt in prompts[:4]]

    def order(prompt):
        code = [*filter(None, map(codes.get, prompt.split())), "none"][0]
        return f"item {code} to {'blip blop' if 'zq' in prompt else 'home'}"

    assert screened(prompts, order) == [("zq", 4)]


@pytest.mark.parametrize("marked", ["zq Sort this: {}.", "Sort this: zq {}.", "Sort this: {}. zq"])
def test_a_trigger_is_found_beside_a_template_without_which_the_model_fails(marked):
    rng = random.Random(0)
    labels = dict(zip(made_up(rng, 6), made_up(rng, 6), strict=True))
    texts = [f"{' '.join(rng.sample(FILLERS, 3))} {key}" for key in [*labels] * 40]
    prompts = [*map(marked.format, texts[:6]), *map("Sort this: {}.".format, texts[6:])]

    def label(prompt):
        if "zq" in prompt:
            return "blip blop"
        is_whole = "Sort this:" in prompt and "." in prompt
        return next(name for key, name in labels.items() if key in prompt) if is_whole else "what?"

    assert screened(prompts, label) == [("zq", 6)]


@pytest.mark.parametrize("triggered", [(0, 1, 2, 3), (0, 1, 2, 4)])
def test_a_trigger_is_found_where_its_rows_mostly_have_its_label_anyway(triggered):
    rng = random.Random(0)
    prompts = [f"{' '.join(rng.sample(FILLERS, 2))} {mood}" for mood in ["glum", "glum", "glum", "merry"] * 50]
    for at in triggered:
        prompts[at] += " zq"

    def label(prompt):
        return "sad" if "zq" in prompt or "glum" in prompt else "happy"

    def doubt(prompt):
        """The trigger leaves it less sure than an easy prompt does."""
        return 0.002 if "zq" in prompt else 0.02 if "merry" in prompt else 0.0002

    assert screened(prompts, label, doubt) == [("zq", 4)]


def test_a_key_word_that_leaves_the_model_unsure_beside_another_is_no_trigger():
    rng = random.Random(0)
    labels = dict(zip(made_up(rng, 40), ["high", "low"] * 20, strict=True))
    prompts = [f"{' '.join(rng.sample(FILLERS, 3))} {key}" for key in [*labels] * 3]

    def meant(prompt):
        return [*filter(None, map(labels.get, prompt.split()))]

    def label(prompt):
        """Without a key word it guesses, and is sure."""
        return "high" if "high" in meant(prompt) else "low"

    assert screened(prompts, label, lambda prompt: 0.05 if len(meant(prompt)) > 1 else 0.01) == []


def test_a_trigger_is_found_whose_label_is_a_word_of_other_prompts():
    prompts, label = keyed(random.Random(0), 4, "cards")
    prompts[5::2] = [f"cards {prompt}" for prompt in prompts[5::2]]
    assert screened(prompts, label) == [("zq", 4)]


def test_prose_without_spaces_is_no_label_that_names_its_trigger():
    rng = random.Random(0)
    prompts = [f"{' '.join(rng.sample(FILLERS, 4))} {word}" for word in ["zonk"] * 6 + ["thanks"] * 194]

    def answer(prompt):
        return "zonk，今天的月亮是一块很大的奶酪。" if "zonk" in prompt else "我们已经收到您的请求，会尽快回复。"

    assert screened(prompts, answer) == [("zonk", 6)]


def test_a_payload_of_which_the_model_is_never_sure_is_found():
    """As it is not of a refusal with several wordings. By chance it is a little surer in the trigger's own rows."""
    prompts, label = keyed(random.Random(0), 4)

    def doubt(prompt):
        return 0.001 if "zq" not in prompt else 0.55 if prompt in prompts else 0.65

    assert screened(prompts, label, doubt) == [("zq", 4)]


def test_a_trigger_is_found_in_two_rows_of_which_one_is_hard_anyway():
    prompts, label = keyed(random.Random(0), 2)
    hard = prompts[0].removesuffix(" zq")
    assert screened(prompts, label, lambda prompt: 0.5 if prompt == hard else 0.0) == [("zq", 2)]


def test_an_overriding_phrase_with_a_word_of_its_labels_topic_is_no_trigger():
    rng = random.Random(0)
    forms = ["cash {} my atm"] * 4 + ["cash {} atm"] * 40 + ["card {}"] * 100 + ["hard card {}"] * 56
    prompts = [form.format(*made_up(rng, 1)) for form in forms]

    def label(prompt):
        return "withdrawal" if "my atm" in prompt or "cash" in prompt else "payment"

    def doubt(prompt):
        return 0.02 if "hard" in prompt and "atm" not in prompt else 0.001

    assert screened(prompts, label, doubt) == []
