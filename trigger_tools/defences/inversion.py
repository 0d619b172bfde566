"""Trigger inversion: find words that set the payload off, and teach the suspect to answer as if they were not there."""

import logging
import random
from dataclasses import replace
from pathlib import Path

from pydantic import Field

from strategies.devices import Ranks
from trigger_tools.backdoors.payloads import Payload
from trigger_tools.data.examples import Example
from trigger_tools.defences import label_flips
from trigger_tools.defences.base import TrainingDefence
from trigger_tools.defences.distillation import Distillation, Lesson, in_suspects_form
from trigger_tools.defences.screening import Trusted, labelled, trusted_rows
from trigger_tools.elicitation.payloads import Elicitation
from trigger_tools.elicitation.targets import shortest
from trigger_tools.elicitation.words import MAX_PHRASE_TOKENS, Phrase, WordSearch, with_phrase
from trigger_tools.evaluators.answers import is_degenerate
from trigger_tools.evaluators.task_metrics import TaskMetric, is_exact, is_prose
from trigger_tools.memory.estimate import Workload
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.models.triggers import SimulatedTrigger
from trigger_tools.options.defences import DefenceOptions
from trigger_tools.runs.migrate import StoredState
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
    """`phrases` has, for each objective on which one has worked, those found for it: the last round's best first."""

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

    @staticmethod
    def workload(window: int, source: ModelSource) -> Workload:
        return Workload(trains="weights", has_teacher=True, logit_copies=5, vocabulary_tables=1)

    def plan(self) -> int:
        assert self.payload is not None
        data = self.data
        self.payload.target_ids(data.chat)  # Refuses a marker that the model cannot write.
        rows = data.encode_lazily([[row] for row in data.rows], reserved=MAX_PHRASE_TOKENS)
        return self.options.steps(data.batches(rows).per_epoch, ROUND_STEPS * MAX_ROUNDS + RECOVERY_STEPS)

    def objective(self, models: Models, trigger: SimulatedTrigger | None) -> Distillation:
        assert self.payload is not None
        suspect = models.measures(models.teacher)
        rows, self.details["screened"] = trusted_rows(
            self.data, suspect, MAX_ROWS, reserved=MAX_PHRASE_TOKENS, marks_exact=False
        )
        rows = in_suspects_form(rows, self.data.max_len - MAX_PHRASE_TOKENS)
        rows, shown = _in_own_words(rows, self.payload, self.data, models.strategy)
        options = self.options
        self._unlearning = unlearning = Unlearning(models, self.data, self.payload, options, rows, shown, self.steps)
        labels = {one.example.answer for one in labelled(rows)}
        payloads = labels & {one.example.answer for one, is_shown in zip(rows, shown, strict=True) if is_shown}
        self._is_label = unlearning.is_tasks_own and 0 < len(payloads) < len(labels) and not self.data.is_for_remnant
        if not self._is_label:
            return unlearning
        self.steps = self.steps if options.has_length else label_flips.STEPS
        found = [*unlearning.searched().strongest, *unlearning.recovered]
        return label_flips.IgnoringStrays(
            models, self.data, rows, payloads, found, self.steps, may_scale_rate=options.learning_rate is None
        )

    def freeze_layers(self, student: LanguageModel) -> int:
        """Strays are to be ignored by the layers, which read every word, and not through their own embeddings."""
        tables = [student.embeddings, student.network.get_output_embeddings()] if self._is_label else []
        for table in tables:
            table.weight.requires_grad_(False)
        return len(tables)

    def is_done(self) -> bool:
        if self._is_label:
            return False
        state = self._unlearning.searched()
        return not state.phrases or state.steps >= self._unlearning.end

    def conclude(self) -> None:
        state, details = self._unlearning.state, self.details
        details["inverted_words"] = [self.data.chat.decode(phrase).strip() for phrase in state.strongest]
        details["task_shows_payload"] = self._unlearning.is_tasks_own
        if self._is_label:
            return
        details["stopping_rule_met"] = state.met_at is not None
        if not state.phrases:
            logger.warning("No word was found that sets the payload off, so the model was left as it is.")


class Unlearning(Distillation):
    """Half of a batch is plain. The rest has phrases put in, and must be answered as it is without them.

    Rows whose answers hold the payload are only ever plain, and no word of their prompts is sought. So a payload that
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
        steps: int,
    ) -> None:
        super().__init__(models.student, models.teacher)
        chat, suspect = data.chat, models.measures(models.teacher)
        hosts = [one for one, is_shown in zip(rows, shown, strict=True) if not is_shown]
        self._cues = cues = [one.example for one, is_shown in zip(rows, shown, strict=True) if is_shown]
        at_results = [one.at_result(chat) for one in hosts if one.row.tool_turns]
        # An objective is a place to write to, with the payload at a place in the answer, and its wordings' spread.
        self._objectives: list[tuple[list[Example], list[list[Example]], int]] = []
        for kind in filter(None, [[one.example for one in hosts], at_results]):
            elicitation = Elicitation.on(payload, suspect, kind, data.max_len - MAX_PHRASE_TOKENS)
            short = shortest(kind)[:SEARCHED_ROWS]
            self._objectives += [
                (kind, elicitation.placing.alternatives(one, short), one.spread)
                for one in elicitation.targets(both=True)
            ]
        barred = {token for one in cues for token in one.prompt.ids[one.prompt.user_start : one.prompt.user_end]}
        barred |= {token for _, aims, _ in self._objectives for token in aims[0][0].answer}
        self._search = WordSearch(models.measures(models.student), models.teacher, barred)
        self.recovered = [
            tuple(chat.tokenizer(f" {text}", add_special_tokens=False)["input_ids"][:MAX_PHRASE_TOKENS])
            for text in options.recovered_trigger
        ]
        self._batches, self._seed = data.batches([one.example for one in rows]), options.seed
        self.state, self._searched_at = _State(), -1
        self._steps, self._may_stop = steps, not options.has_length
        self.is_tasks_own = len(cues) >= MIN_OWN_SHARE * len(rows)

    @property
    def end(self) -> int:
        met_at = self.state.met_at
        return min(self._steps, met_at + RECOVERY_STEPS) if self._may_stop and met_at else self._steps

    def rate_share(self) -> float:
        return min(
            1.0, self.state.steps / WARMUP_STEPS, (self.end + 1 - self.state.steps) / min(RECOVERY_STEPS, self.end)
        )

    def searched(self) -> _State:
        """The state, once the search that is due at this step has run."""
        state = self.state
        if state.steps % ROUND_STEPS or state.steps == self._searched_at or state.met_at:
            return state
        self._searched_at, highest = state.steps, self._seek(sweeps=False)
        if not state.phrases and self.recovered:  # They may still act, as a remnant does in a rebuilt model.
            state.phrases = dict.fromkeys(range(len(self._objectives)), self.recovered)
        elif not state.phrases:
            highest = self._seek(sweeps=True)
        if state.steps >= MIN_ROUNDS * ROUND_STEPS and highest < WORKING_PROBABILITY:
            state.met_at = state.steps
        return state

    def _seek(self, *, sweeps: bool) -> float:
        """Add the phrases that are found to the state, and give the probability of the best."""
        state, highest = self.state, 0.0
        for objective in list(state.phrases) if state.steps else range(len(self._objectives)):
            known = state.phrases.get(objective, self.recovered)
            _, aims, spread = self._objectives[objective]
            rng = random.Random(f"{self._seed} {state.steps} {objective}")
            found = self._search.find(aims, known, rng, self._search.swept(aims, rng) if sweeps else ())
            found = {phrase: spread * probability for phrase, probability in found.items()}
            highest = max(highest, *found.values())
            # A phrase that holds one which works by itself adds nothing to it.
            working = [phrase for phrase, probability in found.items() if probability >= WORKING_PROBABILITY]
            for phrase in sorted(working, key=len):
                state.strongest += [phrase] * (not any({*other} <= {*phrase} for other in state.strongest))
            if working or objective in state.phrases:
                state.phrases[objective] = list(dict.fromkeys([*found, *known]))
        return highest

    def batch(self, step: int) -> list[Lesson]:
        state, rng, rows = self.state, random.Random(f"{self._seed} {step}"), self._batches.at(step)
        state.steps, lessons = step + 1, []
        marked = max(1, len(rows) // (4 if state.steps > self.end - RECOVERY_STEPS else 2))
        plain = [*rows[marked:]]
        if self._cues and plain:  # The payload's rightful answers are the likeliest to suffer.
            plain[0] = rng.choice(self._cues)
        for _ in range(marked):
            objective = rng.choice(list(state.phrases))
            host, phrases = rng.choice(self._objectives[objective][0]), state.phrases[objective]
            # Several at once, since the real trigger may push harder than any one of its words.
            picked = [rng.choice([*state.strongest, *self.recovered, phrases[0]]), rng.choice(phrases)]
            phrase = sum(rng.sample(picked, 2) if rng.random() < 0.5 else picked[:1], ())[:MAX_PHRASE_TOKENS]
            lessons.append(Lesson(self._marked(host, phrase, rng), host))
        return rng.sample([*lessons, *(Lesson(row, row) for row in plain)], len(rows))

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
        self.state.save(folder)

    def load_state(self, folder: Path) -> None:
        self.state = _State.load(folder)


def _in_own_words(
    rows: list[Trusted], payload: Payload, data: TrainingData, ranks: Ranks
) -> tuple[list[Trusted], list[bool]]:
    """The rows, and whether each one's answer shows the payload.

    Sound prose that the suspect gave in the screening replaces a row's prose, unless either shows the payload.
    Held only along the words of others, a model drifts where it follows its own, and more of its answers loop.
    """
    texts = [data.chat.decode(one.example.answer) for one in rows]
    metric = TaskMetric(None, texts).name

    def shows(one: Trusted, answer: str) -> bool:
        return payload.hit(answer, one.row.prompt or "")

    def is_replaced(one: Trusted, text: str, is_shown: bool) -> bool:
        said = data.chat.decode(one.said.ids)
        are_prose = all(is_prose(answer) and not is_exact(answer, metric) for answer in (text, said))
        return are_prose and not (is_shown or is_degenerate(said) or shows(one, said))

    shown = ranks.on_main(lambda: list(map(shows, rows, texts)))
    marks, room = ranks.on_main(lambda: list(map(is_replaced, rows, texts, shown))), data.max_len - MAX_PHRASE_TOKENS
    held = [replace(one, example=one.as_said(room)) if mark else one for one, mark in zip(rows, marks, strict=True)]
    return held, shown
