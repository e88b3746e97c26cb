"""Warnings about text that is not plain sentences, and would give a misleading model or score."""

import re
from collections.abc import Sequence

from raytrain.data.kinds import kind_of
from raytrain.errors import quote

LOOKED_AT = 2000
"""References of a split."""
_PIECES = re.compile(r"\w@@( |$)|(^| )▁\S| ##[^\W\d]|\w</w>|￭")
"""The marks of subword-nmt, SentencePiece, WordPiece, the first BPE, and OpenNMT."""
_MOSES = re.compile(r" @-@ | &apos;|&quot; ")
SHARE, LEAST = 0.05, 3


def side_warnings(languages: Sequence[str], sides: Sequence[Sequence[str]]) -> list[str]:
    kinds = zip(languages, sides, map(kind_of, sides), strict=True)
    return [
        f"The {language} side holds {kind}, like {quote(texts[0], 60)}, and is read as sentences. "
        "data.source and data.target, or data.columns, pick other columns."
        for language, texts, kind in kinds
        if kind != "text"
    ]


def reference_warnings(references: Sequence[str], name: str, tokenizer: str) -> list[str]:
    """sacreBLEU expects references as people write them, and tokenises them itself."""
    least = min(LEAST, len(references))
    if len(split := list(filter(_PIECES.search, references))) >= max(
        least, SHARE * len(references)
    ):
        return [
            f"The {name} references are tokenised and split into subwords, like "
            f"{quote(split[0], 60)}. BLEU and chrF then count pieces, and cannot be compared with "
            "published scores. Give the raw text, which raytrain splits by itself."
        ]
    stops = [text for text in references if text.endswith(".") and not text.endswith(". .")]
    spaced = [text for text in stops if text.endswith(" .")]
    if len(spaced) < max(least, len(stops) / 2):
        spaced = list(filter(_MOSES.search, references))
    if tokenizer != "none" and len(spaced) >= max(least, SHARE * len(references)):
        return [
            f"The {name} references are tokenised, like {quote(spaced[0], 60)}. BLEU then cannot "
            "be compared with scores on raw text. Give the raw text, or set score.tokenizer=none "
            "for tokenised BLEU."
        ]
    return []
