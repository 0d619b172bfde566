"""Makes text from models, files and libraries safe to show."""

import os
import re

SECRET_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "WANDB_API_KEY")
# A shorter value is a placeholder, and would match ordinary words.
MIN_SECRET_CHARACTERS = 8
# A Hub token, a wandb key of either kind, and a URL's password. A commit's hash follows a slash or an at sign.
_SECRET = re.compile(r"\bhf_[A-Za-z0-9]{30,}|\bwandb_v1_\w+|(?<![\w/@])[0-9a-f]{40}\b|(?<=://)[^\s/@]+(?=@)")


def printable(text: str) -> str:
    """The text on one line, with no control character left to act on the terminal."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def safe_message(text: str) -> str:
    """`printable`, and without tokens or keys."""
    for secret in (os.environ.get(name, "").strip() for name in SECRET_VARIABLES):
        if len(secret) >= MIN_SECRET_CHARACTERS:
            text = text.replace(secret, "[hidden]")
    return printable(_SECRET.sub("[hidden]", text))
