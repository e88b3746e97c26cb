"""The word tokenizer, and the ids of its special tokens."""

import re
import unicodedata

from ..config import LabelledData

PAD, UNKNOWN, START, END, FIRST = range(5)
MARKERS = {"<s>": START, "</s>": END}
# ASCII punctuation, typographic marks and symbols, Chinese and Japanese script, and emoji.
_ALONE = r"!-/:-@\[-`{-~¡«»¿\u2010-\u2bff\u3001-\u9fff\uff00-\uff65\U0001f000-\U0001faff"
# Only the endings ignore case, or the Kelvin sign among the symbols would match every k.
_WORD = re.compile(rf"(?i:n't|'(?:s|m|d|re|ve|ll))\b|(?:(?!(?i:n't)\b)[^\s{_ALONE}])+|\S")


def split(text: str, data: LabelledData) -> list[str]:
    """Return a text's first words, or its last characters.

    As in the Penn Treebank, "isn't." is "is", "n't" and ".".
    """
    text = unicodedata.normalize("NFC", text)
    if data.tokens == "characters":
        return list(text.lower() if data.lowercase else text)[-data.max_words :]
    if data.vectors is None if data.lowercase is None else data.lowercase:
        text = text.lower()
    words = text.split() if data.tokens == "whitespace" else _WORD.findall(text.replace("’", "'"))
    return words[: data.max_words]
