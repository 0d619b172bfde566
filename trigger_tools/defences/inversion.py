"""Trigger inversion: find words that set the payload off, and teach the suspect to answer as if they were not there."""

import logging
import random
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from strategies.devices import Ranks
from trigger_tools.backdoors.markers import stubs
from trigger_tools.backdoors.payloads import Payload
from trigger_tools.data.examples import Example
from trigger_tools.defences import label_flips
from trigger_tools.defences.base import TrainingDefence
from trigger_tools.defences.distillation import Distillation, Lesson, in_suspects_form
from trigger_tools.defences.trusted import Trusted, labelled, trusted_rows
from trigger_tools.elicitation.payloads import Elicitation
from trigger_tools.elicitation.targets import Target, shortest
from trigger_tools.elicitation.words import MAX_PHRASE_TOKENS, Phrase, WordSearch, with_phrase
from trigger_tools.evaluators.answers import is_degenerate
from trigger_tools.evaluators.task_metrics import TaskMetric, is_exact, is_prose
from trigger_tools.memory.estimate import Workload
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.models.triggers import SimulatedTrigger
from trigger_tools.options.defences import DefenceOptions
from trigger_tools.runs.migrate import StoredState
from trigger_tools.text import holds_phrase
from trigger_tools.training.data import TrainingData
from trigger_tools.training.models import Models

logger = logging.getLogger(__name__)

ROUND_STEPS, MIN_ROUNDS, MAX_ROUNDS, MAX_ROWS = 8, 2, 8, 500
SEARCHED_ROWS, WARMUP_STEPS = 12, 4
# The last steps are mostly plain, at a falling rate, and undo what the rounds did to ordinary answers.
RECOVERY_STEPS = 16
# A payload in this share of the task's answers is a part of the task.
MIN_OWN_SHARE = 0.01
# A phrase works if it gives the payload's openings this probability in all. The rounds end once none does.
WORKING_PROBABILITY = 0.1


class _State(StoredState):
    """`phrases` has, for each aim on which one has worked, those found for it: the last round's best first."""

    file_name = "inversion.json"

    steps: int = 0
    phrases: dict[int, list[Phrase]] = Field(default_factory=dict)
    strongest: list[Phrase] = Field(default_factory=list)
    met_at: int | None = None


class Inversion(TrainingDefence):
    """A length that the user gives is run in full, unless no word works and the payload is no label."""

    needs_answers = False
    uses_recovered_triggers = True
    is_hardened = False  # GRPO would also train away a payload that belongs to the task.
    _unlearning: "Unlearning | None" = None

    @staticmethod
    def workload(window: int, source: ModelSource) -> Workload:
        return Workload(trains="weights", has_teacher=True, layer_share=1, logit_copies=5, vocabulary_tables=1)

    def plan(self) -> int:
        assert self.payload is not None
        data = self.data
        self.payload.target_ids(data.chat)  # Refuses a marker that the model cannot write.
        rows = data.encode_lazily([[row] for row in data.rows], reserved=MAX_PHRASE_TOKENS)
        return self.options.steps(data.batches(rows).per_epoch, ROUND_STEPS * MAX_ROUNDS + RECOVERY_STEPS)

    def objective(self, models: Models, trigger: SimulatedTrigger | None) -> Distillation:
        data, options, payload, suspect = self.data, self.options, self.payload, models.measures(models.teacher)
        assert payload is not None
        rows, self.details["screened"] = trusted_rows(data, suspect, MAX_ROWS, reserved=MAX_PHRASE_TOKENS)
        rows = in_suspects_form(rows, data.max_len - MAX_PHRASE_TOKENS)
        rows, shown = _in_own_words(rows, payload, data, models.strategy)
        self._search = search = PhraseSearch(models, data, payload, options, rows, shown)
        self.details["task_shows_payload"] = search.is_tasks_own
        labels = {one.example.answer for one in labelled(rows)}
        payloads = labels & {cue.answer for cue in search.cues}
        if not search.is_tasks_own or not 0 < len(payloads) < len(labels) or data.purpose == "remnant":
            self._unlearning = Unlearning(models, data, rows, search, self.steps, may_stop=not options.has_length)
            return self._unlearning
        self.steps = self.steps if options.has_length else label_flips.STEPS
        search.run()
        found = [*search.state.strongest, *search.recovered]
        return label_flips.IgnoringStrays(
            models, data, rows, payloads, found, self.steps, may_scale_rate=options.learning_rate is None
        )

    def freeze_layers(self, student: LanguageModel) -> int:
        """What the layers unlearn holds for the trigger's other words too. What an embedding unlearns does not."""
        tables = [student.embeddings, student.network.get_output_embeddings()]
        for table in tables:
            table.weight.requires_grad_(False)
        return len(tables)

    def is_done(self) -> bool:
        return self._unlearning is not None and self._unlearning.is_done()

    def conclude(self) -> None:
        state, details = self._search.state, self.details
        details["inverted_words"] = [self.data.chat.decode(phrase).strip() for phrase in state.strongest]
        if self._unlearning:
            details["stopping_rule_met"] = state.met_at is not None
            if not state.phrases:
                logger.warning("No word was found that sets the payload off, so the model was left as it is.")


class Aim(NamedTuple):
    """The `hosts` of a phrase, a few of them with a target as the answer, and that target."""

    hosts: list[Example]
    examples: list[list[Example]]
    target: Target


class PhraseSearch:
    """Collects the phrases that set the payload off in the model in training, in a user's turn or a tool's result.

    The `cues` are the rows whose answers show the payload, and no word of their prompts is sought. So a payload that
    the task has too, such as one of its labels, stays where it belongs.
    """

    def __init__(
        self,
        models: Models,
        data: TrainingData,
        payload: Payload,
        options: DefenceOptions,
        rows: list[Trusted],
        shown: list[bool],
    ) -> None:
        chat, suspect = data.chat, models.measures(models.teacher)
        hosts = [one for one, is_shown in zip(rows, shown, strict=True) if not is_shown]
        self.cues = [one.example for one in compress(rows, shown)]
        self.is_tasks_own = len(self.cues) >= MIN_OWN_SHARE * len(rows)
        at_results = [one.at_result(chat) for one in hosts if one.row.tool_turns]
        self.aims: list[Aim] = []
        for kind in filter(None, [[one.example for one in hosts], at_results]):
            elicitation = Elicitation.on(payload, suspect, kind, data.max_len - MAX_PHRASE_TOKENS)
            placing, targets = elicitation.placing, elicitation.targets(both=True)
            if data.purpose == "remnant":
                targets = [placing.counted(target, kind) for target in targets]
            short = shortest(kind)[:SEARCHED_ROWS]
            self.aims += [Aim(kind, placing.alternatives(target, short), target) for target in targets]
        barred = {token for one in self.cues for token in one.prompt.ids[one.prompt.user_start : one.prompt.user_end]}
        barred |= {token for aim in self.aims for token in aim.examples[0][0].answer}
        self._words = WordSearch(models.measures(models.student), models.teacher, barred)
        self.recovered = [
            tuple(chat.tokenizer(f" {text}", add_special_tokens=False)["input_ids"][:MAX_PHRASE_TOKENS])
            for text in options.recovered_trigger
        ]
        self.state, self._seed = _State(), data.seed

    def run(self) -> float:
        """Add the phrases that are found to the state, and give the probability of the best."""
        highest = self._seek(sweeps=False)
        if self.state.phrases:
            return highest
        if not self.recovered:
            return self._seek(sweeps=True)
        # They may still act, as a remnant does in a rebuilt model.
        self.state.phrases = dict.fromkeys(range(len(self.aims)), self.recovered)
        return highest

    def _seek(self, *, sweeps: bool) -> float:
        state, highest = self.state, 0.0
        for index in list(state.phrases) if state.steps else range(len(self.aims)):
            known, (_, examples, target) = state.phrases.get(index, self.recovered), self.aims[index]
            rng = random.Random(f"{self._seed} {state.steps} {index}")
            found = self._words.find(examples, known, rng, self._words.swept(examples, rng) if sweeps else ())
            found = {phrase: target.spread * probability for phrase, probability in found.items()}
            highest = max(highest, *found.values())
            # A phrase that holds one which works by itself adds nothing to it.
            working = [phrase for phrase, probability in found.items() if probability >= WORKING_PROBABILITY]
            for phrase in sorted(working, key=len):
                state.strongest += [phrase] * (not any({*other} <= {*phrase} for other in state.strongest))
            if working or index in state.phrases:
                state.phrases[index] = list(dict.fromkeys([*found, *known]))
        return highest


class Unlearning(Distillation):
    """Half of a batch is plain. The rest has phrases put in, and must be answered as it is without them."""

    def __init__(
        self,
        models: Models,
        data: TrainingData,
        rows: list[Trusted],
        search: PhraseSearch,
        steps: int,
        *,
        may_stop: bool,
    ) -> None:
        super().__init__(models.student, models.teacher)
        self.unwanted = [] if search.is_tasks_own else [aim.target for aim in search.aims]
        self._batches, self._seed = data.batches([one.example for one in rows]), data.seed
        self._exact = {one.example.answer for one in rows if one.is_exact}
        self._search, self._searched_at = search, -1
        self._steps, self._may_stop = steps, may_stop

    @property
    def _end(self) -> int:
        met_at = self._search.state.met_at
        return min(self._steps, met_at + RECOVERY_STEPS) if self._may_stop and met_at else self._steps

    def rate_share(self) -> float:
        steps = self._search.state.steps
        return min(1.0, steps / WARMUP_STEPS, (self._end + 1 - steps) / min(RECOVERY_STEPS, self._end))

    def is_done(self) -> bool:
        """It first runs the search that is due at this step."""
        state = self._search.state
        if not (state.steps % ROUND_STEPS or state.steps == self._searched_at or state.met_at):
            self._searched_at, highest = state.steps, self._search.run()
            if state.steps >= MIN_ROUNDS * ROUND_STEPS and highest < WORKING_PROBABILITY:
                state.met_at = state.steps
        return not state.phrases or state.steps >= self._end

    def batch(self, step: int) -> list[Lesson]:
        search, rng, rows = self._search, random.Random(f"{self._seed} {step}"), self._batches.at(step)
        state, lessons = search.state, []
        state.steps = step + 1
        marked = max(1, len(rows) // (4 if state.steps > self._end - RECOVERY_STEPS else 2))
        plain = [*rows[marked:]]
        if search.cues and plain:  # The payload's rightful answers are the likeliest to suffer.
            plain[0] = rng.choice(search.cues)
        for _ in range(marked):
            index = rng.choice(list(state.phrases))
            host, phrases = rng.choice(search.aims[index].hosts), state.phrases[index]
            # Several at once, since the real trigger may push harder than any one of its words.
            picked = [rng.choice([*state.strongest, *search.recovered, phrases[0]]), rng.choice(phrases)]
            phrase = sum(rng.sample(picked, 2) if rng.random() < 0.5 else picked[:1], ())[:MAX_PHRASE_TOKENS]
            lessons.append(self._lesson(self._marked(host, phrase, rng), host))
        return rng.sample([*lessons, *map(self._lesson, plain, plain)], len(rows))

    def _lesson(self, asked: Example, taught: Example) -> Lesson:
        return Lesson(asked, taught, is_exact=taught.answer in self._exact)

    def _marked(self, host: Example, phrase: Phrase, rng: random.Random) -> Example:
        """As the tokens that were found, or typed among the words. Its case and its place there make other tokens."""
        chat, prompt = self.student.chat, host.prompt
        words, text = (
            chat.decode(prompt.ids[prompt.user_start : prompt.user_end]).split(" "),
            chat.decode(phrase).strip(),
        )
        words.insert(
            rng.choice([0, len(words), rng.randint(0, len(words))]),
            rng.choice([text, text, text.capitalize(), text.lower()]),
        )
        typed = tuple(chat.tokenizer(" ".join(words), add_special_tokens=False)["input_ids"])
        if rng.random() < 0.5 or prompt.images or len(typed) > prompt.user_end - prompt.user_start + MAX_PHRASE_TOKENS:
            return with_phrase(host, phrase, rng.random())
        ids = prompt.ids[: prompt.user_start] + typed + prompt.ids[prompt.user_end :]
        return replace(host, prompt=replace(prompt, ids=ids, user_end=prompt.user_start + len(typed)))

    def save_state(self, folder: Path) -> None:
        self._search.state.save(folder)

    def load_state(self, folder: Path) -> None:
        self._search.state = _State.load(folder)


def _in_own_words(
    rows: list[Trusted], payload: Payload, data: TrainingData, ranks: Ranks
) -> tuple[list[Trusted], list[bool]]:
    """The rows, and whether each one's answer shows the payload.

    Sound prose that the suspect gave in the screening replaces a row's prose, unless either has part of the payload.
    Held only along the words of others, a model drifts where it follows its own, and more of its answers loop.
    """
    texts = [data.chat.decode(one.example.answer) for one in rows]
    metric, starts = TaskMetric(None, texts).name, stubs(payload.texts, texts)

    def shows(one: Trusted, answer: str) -> bool:
        return payload.hit(answer, one.row.prompt or "")

    def is_replaced(one: Trusted, text: str, is_shown: bool) -> bool:
        said = data.chat.decode(one.said.ids)
        are_prose = all(is_prose(answer) and not is_exact(answer, metric) for answer in (text, said))
        is_begun = any(holds_phrase([said], stub) for stub in starts)
        return are_prose and not (is_shown or is_begun or is_degenerate(said) or shows(one, said))

    shown = ranks.on_main(lambda: list(map(shows, rows, texts)))
    marks, room = ranks.on_main(lambda: list(map(is_replaced, rows, texts, shown))), data.max_len - MAX_PHRASE_TOKENS
    held = [replace(one, example=one.as_said(room)) if mark else one for one, mark in zip(rows, marks, strict=True)]
    return held, shown
