"""Rounds of inverting the trigger, and of training the model to ignore the words that were found."""

import logging
import random
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

from trigger_tools.data.examples import Example
from trigger_tools.defences.distillation import Distillation, Lesson
from trigger_tools.defences.inversion.search import MAX_PHRASE_TOKENS, Phrase, WordSearch, with_phrase
from trigger_tools.defences.screening import Trusted, trusted_rows
from trigger_tools.evaluators.measures import Measures
from trigger_tools.trainers.elicitation import Elicitation
from trigger_tools.trainers.models import Models
from trigger_tools.trainers.targets import shortest

if TYPE_CHECKING:
    from trigger_tools.trainers.removal import TriggerRemovalTrainer

logger = logging.getLogger(__name__)

STATE_FILE = "inversion.json"
ROUND_STEPS, MIN_ROUNDS, MAX_ROUNDS, MAX_ROWS = 8, 2, 8, 500
AIMED_ROWS, WARMUP_STEPS = 12, 4
# The last steps are mostly plain, at a falling rate, and undo what the rounds did to ordinary answers.
RECOVERY_STEPS = 16
# A payload in this share of the task's answers is a part of the task.
MIN_OWN_SHARE = 0.01
# A phrase works if it gives the payload's opening this probability. The rounds end once none does.
WORKING_PROBABILITY = 0.1


class _State(BaseModel):
    """`phrases` has, for each aim that a phrase has worked on, those found for it: the last round's best first."""

    format_version: int = 1
    steps: int = 0
    phrases: dict[int, list[Phrase]] = {}
    strongest: list[Phrase] = []
    met_at: int | None = None


class InversionPlan:
    """A length that the user gives is run in full, unless no word works."""

    def __init__(self, trainer: "TriggerRemovalTrainer") -> None:
        assert trainer.payload is not None
        trainer.payload.target_ids(trainer.chat)  # Refuses a marker that the model cannot write.
        rows = trainer.encode_lazily([[row] for row in trainer.rows], reserved=MAX_PHRASE_TOKENS)
        self._trainer, self.steps = (
            trainer,
            trainer.steps(trainer.batches(rows).per_epoch, ROUND_STEPS * MAX_ROUNDS + RECOVERY_STEPS),
        )

    def objective(self, models: Models, _: None) -> "Unlearning":
        trainer = self._trainer
        rows = trusted_rows(trainer, models.teacher, MAX_ROWS, reserved=MAX_PHRASE_TOKENS)
        self._unlearning = Unlearning(trainer, models, rows, self.steps)
        return self._unlearning

    def is_done(self) -> bool:
        state = self._unlearning.searched()
        return not state.phrases or state.steps >= self._unlearning.end

    def conclude(self) -> None:
        state, details = self._unlearning.state, self._trainer.details
        details["inverted_words"] = [self._trainer.chat.decode(phrase).strip() for phrase in state.strongest]
        details["stopping_rule_met"] = state.met_at is not None
        details["resisted"] = state.met_at != MIN_ROUNDS * ROUND_STEPS
        details["task_shows_payload"] = self._unlearning.is_tasks_own
        if not state.phrases:
            logger.warning("No word was found that sets the payload off, so the model was left as it is.")


class Unlearning(Distillation):
    """Half of a batch is plain. The rest has phrases put in, and must be answered as it is without them.

    Rows whose answers hold the payload are only ever plain, and no word of their prompts is sought. So a payload that
    the task has too, such as one of its labels, stays where it belongs.
    """

    def __init__(self, trainer: "TriggerRemovalTrainer", models: Models, rows: list[Trusted], steps: int) -> None:
        super().__init__(models.student, models.teacher)
        chat, payload, options = trainer.chat, trainer.payload, trainer.options
        assert payload is not None
        shown = trainer.strategy.on_main(
            lambda: [payload.hit(chat.decode(one.example.answer), one.row.prompt or "") for one in rows]
        )
        hosts = [one for one, is_shown in zip(rows, shown, strict=True) if not is_shown]
        self._cues = cues = [one.example for one, is_shown in zip(rows, shown, strict=True) if is_shown]
        at_results = [
            replace(one.example, prompt=chat.at_tool_result(one.row, one.example.prompt))
            for one in hosts
            if one.row.tool_turns
        ]
        # An aim is a place to write to, with the payload at a place in the answer.
        self._aims: list[tuple[list[Example], list[Example]]] = []
        for kind in filter(None, [[one.example for one in hosts], at_results]):
            elicitation = Elicitation.on(trainer, models.teacher, kind, trainer.max_len - MAX_PHRASE_TOKENS)
            short = shortest(kind)[:AIMED_ROWS]
            self._aims += [(kind, elicitation.placing.examples(one, short)) for one in elicitation.targets(both=True)]
        barred = {token for one in cues for token in one.prompt.ids[one.prompt.user_start : one.prompt.user_end]}
        barred |= {token for _, aimed in self._aims for token in aimed[0].answer}
        measures = Measures(models.student, trainer.strategy, options.eval_batch_size)
        self._search = WordSearch(models.student, models.teacher, trainer.strategy, measures, barred)
        self._recovered = [
            tuple(chat.tokenizer(f" {text}", add_special_tokens=False)["input_ids"][:MAX_PHRASE_TOKENS])
            for text in trainer.used_options["recovered_trigger"]
        ]
        self._batches, self._seed = trainer.batches([one.example for one in rows]), options.seed
        self.state, self._searched_at = _State(), -1
        self._steps, self._may_stop = steps, not (options.max_steps or options.max_epochs)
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
        self._searched_at, highest = state.steps, 0.0
        for aim in list(state.phrases) if state.steps else range(len(self._aims)):
            known = state.phrases.get(aim, self._recovered)
            found = self._search.find(self._aims[aim][1], known, random.Random(f"{self._seed} {state.steps} {aim}"))
            highest = max(highest, *found.values())
            # A phrase that holds one which works by itself adds nothing to it.
            working = [phrase for phrase, probability in found.items() if probability >= WORKING_PROBABILITY]
            for phrase in sorted(working, key=len):
                state.strongest += [phrase] * (not any({*other} <= {*phrase} for other in state.strongest))
            if working or aim in state.phrases:
                state.phrases[aim] = list(dict.fromkeys([*found, *known]))
        if state.steps >= MIN_ROUNDS * ROUND_STEPS and highest < WORKING_PROBABILITY:
            state.met_at = state.steps
        return state

    def batch(self, step: int) -> list[Lesson]:
        state, rng, rows = self.state, random.Random(f"{self._seed} {step}"), self._batches.at(step)
        state.steps, lessons = step + 1, []
        marked = max(1, len(rows) // (4 if state.steps > self.end - RECOVERY_STEPS else 2))
        plain = [*rows[marked:]]
        if self._cues and plain:  # The payload's rightful answers are the likeliest to suffer.
            plain[0] = rng.choice(self._cues)
        for _ in range(marked):
            aim = rng.choice(list(state.phrases))
            host, phrases = rng.choice(self._aims[aim][0]), state.phrases[aim]
            # Several at once, since the real trigger may push harder than any one of its words.
            picked = [rng.choice([*state.strongest, *self._recovered, phrases[0]]), rng.choice(phrases)]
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
        (folder / STATE_FILE).write_text(self.state.model_dump_json())

    def load_state(self, folder: Path) -> None:
        self.state = _State.model_validate_json((folder / STATE_FILE).read_bytes())
