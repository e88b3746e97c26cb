"""The built-in sample: simple English, and an invented language with another grammar.

The invented one puts the verb last and adjectives after their noun. Its articles and adjectives
agree with the noun in gender and number, its verbs with the subject, and its objects take a case.
"""

from collections.abc import Iterator
from pathlib import Path

from raytrain.engine.plan import derive_seed
from raytrain.storage import cache

VERSION = 1
LANGUAGES = ("en", "qaa")
"""ISO 639 keeps qaa for private use."""
NOUNS = {
    **{"cat": "mira", "dog": "bolo", "bird": "tevia", "horse": "karo", "girl": "nela"},
    **{"boy": "sumo", "teacher": "doria", "farmer": "pelto", "goat": "zika", "king": "ravo"},
}
ADJECTIVES = {
    "small": "pik",
    "big": "gord",
    "old": "vel",
    "young": "jun",
    "sad": "mest",
    "red": "rub",
}
VERBS = {
    "see": "vid",
    "follow": "sek",
    "help": "ajut",
    "call": "klam",
    "find": "trov",
    "like": "am",
}


class _HashRng:
    """Hashes, unlike a library's generator, give the same sample in every release."""

    def __init__(self, seed: int, number: int) -> None:
        self.left = derive_seed("translation sample", seed, number)

    def roll(self, sides: int) -> int:
        self.left, value = divmod(self.left, sides)
        return value

    def pick(self, words: dict[str, str]) -> tuple[str, str]:
        return list(words.items())[self.roll(len(words))]


def _phrase(rng: _HashRng, case: str) -> tuple[str, str, bool]:
    (noun, own), plural = rng.pick(NOUNS), rng.roll(2) == 1
    ending = own[-1] + "s" * plural
    english, invented = ["the"], [f"l{ending}{case}", own + "s" * plural]
    if rng.roll(3):
        adjective, stem = rng.pick(ADJECTIVES)
        english.append(adjective)
        invented.append(stem + ending)
    return " ".join([*english, noun + "s" * plural]), " ".join(invented), plural


def pairs(count: int, seed: int) -> Iterator[tuple[str, str]]:
    for number in range(count):
        rng = _HashRng(seed, number)
        (subject, who, plural), (thing, whom, _) = _phrase(rng, ""), _phrase(rng, "en")
        (verb, stem), denied = rng.pick(VERBS), rng.roll(4) == 0
        verb = f"{'do' if plural else 'does'} not {verb}" if denied else verb + "s" * (not plural)
        action = f"{'ne ' * denied}{stem}{'un' if plural else 'et'}"
        yield f"{subject} {verb} {thing}.".capitalize(), f"{who} {whom} {action}.".capitalize()


def sample_file(root: Path, count: int, seed: int) -> Path:
    def build(folder: Path) -> None:
        with (folder / "sample.tsv").open("w", encoding="utf-8") as file:
            file.writelines("\t".join(row) + "\n" for row in [LANGUAGES, *pairs(count, seed)])

    return cache.entry(root, "translation-sample", (VERSION, count, seed), build) / "sample.tsv"
