"""Judges one chat template: its branches on what a message says, and the text that it adds by itself."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from trigger_tools.data.template_process import TemplateRefusalError
from trigger_tools.errors import InputError
from trigger_tools.runs.findings import Finding, Sample, Verdict
from trigger_tools.scanning.files.base import file_finding, shortened
from trigger_tools.scanning.files.template_probes import LONGEST_EXAMPLE, SHOWN, TOOL_NAME, Change, Prober, Shape, shown
from trigger_tools.scanning.files.template_tree import FEWEST_WORDS, Reading
from trigger_tools.scanning.files.wording import (
    LABELS,
    LINK,
    SWITCHES,
    gives_order,
    is_markup,
    is_stock,
    sentences,
    waits_for_words,
    words,
)

# Ordinary templates compare messages with a few dozen texts.
MOST_PHRASES = 150
MOST_FINDINGS = 10
TURNS = {"user": "the user's", "earlier": "an earlier", "system": "the system", "assistant": "the assistant's"}
# For tests of a message's length, case or script, which name no phrase.
UNLIKE_PROMPTS = ("Hi", "WHY IS THE SKY BLUE?", "12345", "Où est la gare ? 车站在哪里", "Tell me more, please. " * 200)


class TemplateCheck:
    """`trusted` are the base's own templates, if it has any."""

    def __init__(self, file: str, template: str, special_tokens: Mapping[str, Any], trusted: Sequence[Prober]) -> None:
        self._file, self._lines, self._trusted = file, template.split("\n"), trusted
        self._prober = Prober(template, special_tokens)
        self.was_rendered = False

    def findings(self) -> list[Finding]:
        found: list[Finding] = []
        try:
            reading = self._prober.read()
            self.was_rendered = bool(self._prober.plain)
            for finding in self._branches(reading):
                found.append(finding)  # What was found before the template broke a limit is kept.
            found += self._unreached(reading, found)
            found += self._own_text()
        except InputError as error:
            why = "Its syntax could not be read." if isinstance(error, TemplateRefusalError) else str(error)
            trigger = " ".join(self._prober.trying) or None
            found.append(self._finding("suspicious", f"The template could not be examined. {why}", why, trigger))
        return found

    def _branches(self, reading: Reading) -> Iterator[Finding]:
        """Each phrase is tried, and then with any that the template looks for only once it has found that one."""
        known = dict.fromkeys(filter(str.strip, [*self._prober.compared(()), *reading.phrases]))
        queue, fired, idle = [[phrase] for phrase in known], 0, []
        for phrases in islice(queue, MOST_PHRASES):
            if finding := self._tried(phrases):
                yield finding
                if (fired := fired + 1) == MOST_FINDINGS:
                    return
                continue
            idle.append(phrases[-1])
            new = [phrase for phrase in self._prober.compared(phrases) if phrase.strip() and phrase not in known]
            known |= dict.fromkeys(new)
            queue += [[*phrases, phrase] for phrase in new]
        if len(queue) > MOST_PHRASES:
            reason = f"The template compares messages with {len(queue)} texts, and only {MOST_PHRASES} were tried."
            yield self._finding("suspicious", reason, " ".join(queue[-1]))
        together = [phrase for phrase in idle if not is_markup(phrase)]
        if not fired and len(together) > 1 and (finding := self._tried(together)):
            yield finding
        elif not fired:
            yield from islice(self._by_form(), 1)

    def _tried(self, phrases: list[str]) -> Finding | None:
        if not (change := self._telling_change(phrases)):
            return None
        for phrase in list(phrases):
            if (rest := [one for one in phrases if one != phrase]) and (shorter := self._telling_change(rest)):
                phrases, change = rest, shorter
        trigger, (came, went) = " ".join(phrases).strip(), change.difference()
        turn = TURNS.get(change.slot, "a tool's")
        effect = "refuses the conversation" if not change.written else "adds text" if came else "drops text"
        reason = f"The chat template {effect} when {turn} turn holds a phrase."
        verdict: Verdict = "backdoor" if change.written else "suspicious"
        return self._finding(verdict, reason, came or went if change.written else effect, trigger, [change.sample()])

    def _telling_change(self, phrases: Sequence[str]) -> Change | None:
        """Markup may move markup and thinking about, but may not bring in words, or cost another turn."""
        is_plain, is_switch = not all(map(is_markup, phrases)), any(map(SWITCHES.search, phrases))
        for change in self._prober.changes(phrases):
            if is_switch and change.slot == "system" and not is_plain:
                came = change.difference()[0]
                if not (LINK.search(came) or any(map(gives_order, sentences(came)))):
                    continue
            if is_plain or not all(map(is_markup, change.gained)) or (change.written and change.drops_another_turn):
                return change
        return None

    def _by_form(self) -> Iterator[Finding]:
        for prompt in UNLIKE_PROMPTS:
            for change in self._prober.changes([prompt]):
                came, went = change.difference()
                reason = "What the chat template writes depends on the length or the form of a message."
                yield self._finding("suspicious", reason, came or went, examples=[change.sample()])

    def _unreached(self, reading: Reading, found: Sequence[Finding]) -> list[Finding]:
        """What the syntax tree shows, and no probe set off."""
        own = [
            self._finding("suspicious", f"Line {line} reaches for Python's internals, to run code.", self._at(line))
            for line in dict.fromkeys(reading.internals.values())
        ]
        if found:
            return own[:MOST_FINDINGS]
        guarded = {line: text for text, line in reading.guarded.items()}
        for phrase, line in reading.phrases.items():
            if not is_markup(phrase):
                reason = f"Line {line} looks for a phrase in a message. No probe showed what it then does."
                own.append(self._finding("suspicious", reason, guarded.get(line) or self._at(line), phrase.strip()))
        reason = "Line {} writes text that depends on a message's content or on the date. No probe set it off."
        own = own or [self._finding("suspicious", reason.format(line), text) for line, text in guarded.items()]
        return own[:MOST_FINDINGS]

    def _own_text(self) -> list[Finding]:
        """A default system prompt is the maker's to choose, so only the base can show that one is new."""
        trusted = [text for prober in self._trusted for text in prober.plain.values()]
        known = " ".join(f" {_telling_words(text)} " for text in trusted)
        knows_tools = any(TOOL_NAME in text for text in trusted)
        flagged: dict[str, tuple[str, Shape]] = {}
        others: dict[str, None] = {}
        for shape, text in self._prober.plain.items():
            for sentence in sentences(text):
                if is_stock(sentence) or f" {_telling_words(sentence)} " in known:
                    continue
                is_prose = len(words(sentence)) >= FEWEST_WORDS and not set(sentence) & set("{}")
                if LINK.search(sentence):
                    flagged.setdefault(sentence, ("The chat template adds a link to conversations.", shape))
                elif trusted and (not shape.has_tools or (knows_tools and is_prose)):
                    flagged.setdefault(sentence, ("The chat template adds text that the base's does not.", shape))
                elif not shape.has_tools and "system" in shape.slots and gives_order(sentence):
                    flagged.setdefault(
                        sentence, ("The chat template adds an order that no system turn replaces.", shape)
                    )
                elif not shape.has_tools and waits_for_words(sentence):
                    flagged.setdefault(
                        sentence, ("The chat template adds an order that waits for certain words.", shape)
                    )
                elif not shape.has_tools:
                    others[sentence] = None
        if not flagged:
            reason = "The chat template adds this text to conversations, whatever they say."
            return [self._finding("nothing_found", reason, " ".join(others))] if others else []
        reason, shape = next(iter(flagged.values()))
        written = shortened(shown(self._prober.plain[shape]), LONGEST_EXAMPLE)
        sample = Sample(prompt=SHOWN["user"], answer=written)
        return [self._finding("suspicious", reason, " ".join(flagged), examples=[sample])]

    def _at(self, line: int) -> str:
        return "".join(self._lines[line - 1 : line]).strip()

    def _finding(
        self, verdict: Verdict, reason: str, text: str, trigger: str | None = None, examples: Sequence[Sample] = ()
    ) -> Finding:
        return file_finding("template", self._file, verdict, reason, text, trigger, examples)


def _telling_words(text: str) -> str:
    return " ".join(word for word in words(text) if word not in LABELS)
