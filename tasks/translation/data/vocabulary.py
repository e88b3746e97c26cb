"""The tokenizer's interface, and SentencePiece behind it. A piece is a subword token."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import sentencepiece

from raytrain.errors import UsageError

FILE = "sentencepiece.model"
BACK = "<back>"
BYTES_PER_PIECE = 100
"""A corpus gets a piece for this much text, beyond its characters. With more, most pieces would be
whole words that are seen once."""
TRAINING: dict[str, Any] = {
    "model_type": "bpe",
    "hard_vocab_limit": False,
    "normalization_rule_name": "identity",  # or output could not match a reference's own signs
    **{"pad_id": 0, "unk_id": 1, "bos_id": 2, "eos_id": 3, "control_symbols": [BACK]},
    **{"num_threads": 1, "minloglevel": 2},
}
RESERVED = 6
"""The five above, and the sign for a space."""


@dataclass(frozen=True)
class SpecialTokens:
    """The tokens that are not text. The lists have an entry for each of the two directions."""

    pad: int
    end: int
    before: Sequence[Sequence[int]]
    """Tokens before a source."""
    after: Sequence[Sequence[int]]
    lead: Sequence[Sequence[int]]
    """Tokens that the decoder starts from, equally many in both directions."""
    banned: Sequence[int]
    """Tokens that no translation has."""


class Vocabulary(ABC):
    marks: SpecialTokens
    size: int
    unknown: int | None

    @abstractmethod
    def encode(self, texts: list[str], side: int) -> list[list[int]]:
        """Return pieces without special tokens, for the source language (side 0) or the target."""

    @abstractmethod
    def decode(self, sentences: list[list[int]]) -> list[str]: ...


class SentencePiece(Vocabulary):
    """A SentencePiece model. Special tokens that a user's model lacks get ids after its last."""

    def __init__(self, model: bytes) -> None:
        self.processor = own = sentencepiece.SentencePieceProcessor(model_proto=model)
        back = own.piece_to_id(BACK)
        ids = [own.pad_id(), own.bos_id(), own.eos_id(), back if own.is_control(back) else -1]
        spare = count(len(own))
        pad, start, end, back = (each if each >= 0 else next(spare) for each in ids)
        self.size, self.unknown = next(spare), own.unk_id()
        controls = [each for each in range(len(own)) if own.is_control(each)]
        banned = sorted({pad, start, back, self.unknown, *controls} - {end})
        self.marks = SpecialTokens(pad, end, [[], []], [[end], [end]], [[start], [back]], banned)

    def encode(self, texts: list[str], side: int) -> list[list[int]]:
        sentences: list[list[int]] = self.processor.encode(texts) if texts else []
        return sentences

    def decode(self, sentences: list[list[int]]) -> list[str]:
        return [self.processor.decode(each) if each else "" for each in sentences]

    def names(self) -> list[str | int]:
        """Return what each token is called in any vocabulary: its piece, or its special role."""
        own, marks = self.processor, self.marks
        special = [marks.pad, marks.end, marks.lead[0][0], marks.lead[1][0], own.unk_id()]
        return [special.index(n) if n in special else own.id_to_piece(n) for n in range(self.size)]


def train_pieces(texts: Iterable[list[str]], again: Iterable[list[str]], most: int) -> bytes:
    """Train a model of at most `most` pieces. Both iterables give the same batches of text."""
    characters: set[str] = set()
    size = 0
    for batch in texts:
        joined = "".join(batch)
        characters.update(joined)
        size += len(joined.encode())
    needed = len(characters - {" "}) + RESERVED
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(text[:1000] for batch in again for text in batch),
            model_writer=model,
            vocab_size=min(most, needed + size // BYTES_PER_PIECE),
            # Where characters would fill the vocabulary, the rarest make room for words.
            character_coverage=1.0 if needed <= 0.75 * most else 0.9995,
            **TRAINING,
        )
    except RuntimeError as error:
        if "required_chars" not in str(error):
            raise UsageError(f"SentencePiece cannot learn from the text: {error}") from None
        raise UsageError(
            f"data.vocabulary_size={most} has no room for the text's {len(characters):,} "
            f"characters. Raise it to {2 * needed:,} or so."
        ) from None
    return model.getvalue()
