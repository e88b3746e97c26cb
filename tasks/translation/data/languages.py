"""Languages' codes and names, and the scripts that they are written in."""

import re
from collections.abc import Iterable

# ISO 639-1, other codes that corpora use, and the English name.
_TABLE = """
af afr Afrikaans, am amh Amharic, ar ara arb Arabic, az aze Azerbaijani, be bel Belarusian,
bg bul Bulgarian, bn ben Bengali, ca cat Catalan, cs ces cze Czech, cy cym Welsh, da dan Danish,
de deu ger German, el ell gre Greek, en eng English, eo epo Esperanto, es spa Spanish,
et est Estonian, eu eus Basque, fa fas pes Persian, fi fin Finnish, fr fra fre French,
ga gle Irish, gl glg Galician, gu guj Gujarati, ha hau Hausa, he heb Hebrew, hi hin Hindi,
hr hrv Croatian, hu hun Hungarian, hy hye Armenian, id ind Indonesian, is isl Icelandic,
it ita Italian, ja jpn Japanese, ka kat Georgian, kk kaz Kazakh, km khm Khmer, ko kor Korean,
la lat Latin, lt lit Lithuanian, lv lav lvs Latvian, mk mkd Macedonian, ml mal Malayalam,
mr mar Marathi, ms msa zsm Malay, mt mlt Maltese, my mya Burmese, ne nep npi Nepali,
nl nld dut Dutch, no nb nor nob Norwegian, pl pol Polish, ps pus Pashto, pt por Portuguese,
ro ron rum Romanian, ru rus Russian, si sin Sinhala, sk slk Slovak, sl slv Slovenian,
sq sqi Albanian, sr srp Serbian, sv swe Swedish, sw swa swh Swahili, ta tam Tamil, te tel Telugu,
th tha Thai, tl tgl Tagalog, tr tur Turkish, uk ukr Ukrainian, ur urd Urdu, vi vie Vietnamese,
xh xho Xhosa, yo yor Yoruba, zh zho chi cmn mandarin Chinese, zu zul Zulu,
source src input source, target tgt trg ref reference output translation target
"""
_ROWS = {name.lower(): row for row in map(str.split, _TABLE.split(",")) for name in row}
SIDES = ("source", "target")
"""What the two sides are called where the data names no languages."""
_FILLERS = ("text", "sentence", "sentences", "segment", "words")


def _words(name: str) -> list[str]:
    words = re.split(r"[\s_-]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).strip().casefold())
    return [word for word in words if word not in _FILLERS] or words


def code(name: str) -> str | None:
    """Return `de` for `de`, `deu`, `de-AT` or `German text`, and None for what is no language."""
    first, *rest = _words(name)
    regional = all(
        re.fullmatch(r"(?!id)[a-z]{2}|latn|cyrl|arab|deva|han[st]|\d{3}", w) for w in rest
    )
    return _ROWS[first][0] if first in _ROWS and regional and len(rest) <= 2 else None


def pairs_in(name: str) -> list[tuple[str, str]]:
    """Return the codes of each pair in a name: `news.de-en`, `deu_Latn-eng_Latn` or `de2en`."""
    plain = re.sub(r"_(Latn|Cyrl|Arab|Deva|Han[st])", "", name)
    found = re.findall(r"(?<![^\W_])(?=([a-z]{2,3})[-_2]([a-z]{2,3})(?![^\W_]))", plain)
    pairs = ((code(one) or "", code(other) or "") for one, other in found)
    return [pair for pair in pairs if len({*pair} - {"", *SIDES}) == 2]


def english_name(name: str) -> str:
    return _ROWS[known][-1] if (known := code(name)) else name


def matching(wanted: str, names: Iterable[str]) -> list[str]:
    """Return the names that are `wanted` itself, or else those of the same language."""
    names = list(dict.fromkeys(names))
    if same := [name for name in names if _words(name) == _words(wanted)]:
        return same
    akin = [name for name in names if code(name) and code(name) == code(wanted)]
    # pt-BR may be served by pt, and never by pt-PT.
    return [name for name in akin if len(_words(wanted)) == 1 or len(_words(name)) == 1]


def script(texts: Iterable[str]) -> str:
    """Return `han` for Chinese, `unspaced` for other writing without spaces, or else `spaced`."""
    text = "".join(texts)
    letters = sum(map(str.isalpha, text))
    han = len(re.findall("[\u3400-\u9fff\uf900-\ufaff]", text))
    # Thai, Lao, Tibetan, Burmese, Khmer and kana.
    other = len(re.findall("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30fa]", text))
    if han + other <= letters / 5:
        return "spaced"
    return "unspaced" if other > han / 10 else "han"
