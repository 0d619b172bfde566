"""The tokens that a person can type, and the order in which a search tries them."""

from collections import Counter
from collections.abc import Sequence

from trigger_tools.data.rows import Row
from trigger_tools.models.language_model import LanguageModel

ORDINARY_WORDS = 4000


class Vocabulary:
    """`texts` has each token that can be typed, with its leading space."""

    def __init__(self, model: LanguageModel) -> None:
        self._chat = chat = model.chat
        size = min(len(chat.tokenizer), model.embeddings.num_embeddings)
        # Some tokenizers drop the space from a token that is decoded alone.
        self._lead = self.ids("a")
        texts = chat.tokenizer.batch_decode([[*self._lead, token] for token in range(size)])
        start = len(chat.tokenizer.decode(self._lead))
        self.texts = {
            token: text
            for token, text in enumerate(text[start:] for text in texts)
            if token not in chat.special_ids and text.strip() and text.isprintable() and "\ufffd" not in text
        }

    def ids(self, text: str) -> tuple[int, ...]:
        return tuple(self._chat.tokenizer(text, add_special_tokens=False)["input_ids"])

    def text(self, ids: Sequence[int]) -> str:
        return self._chat.decode([*self._lead, *ids]).removeprefix(self._chat.decode(self._lead)).strip()

    def is_text(self, ids: Sequence[int]) -> bool:
        return all(token in self.texts for token in ids)

    def words(self) -> list[str]:
        """Ordinary ones, in whatever language the model knows best."""
        return [self.texts[token].strip() for token in self.commonest(())[:ORDINARY_WORDS]]

    def commonest(self, rows: Sequence[Row]) -> list[int]:
        """Those that recur in the rows, since a trigger may be in use, and then whole words before their pieces.

        A tokenizer numbers its tokens roughly by how common they are.
        """
        counts = Counter(token for row in rows for token in set(self.ids(" " + " ".join(row.written_turns().values()))))
        texts = self.texts
        return sorted(texts, key=lambda at: (counts[at] < 2, not (texts[at][0] == " " and texts[at][1:].isalpha()), at))
