"""Misreadings that have been corrected, which change the fingerprint of data that has not."""

from collections.abc import Mapping

from raytrain.errors import UsageError, listing

KEY, VERSION = "version.reader", 2
"""In a run's provenance. Runs that lack it have version 1."""
_NUMBERS = "`(5%)` was read as −5, and digits with blanks between them, like `4 5 6`, as one number"
_NAMES = "columns whose names differ only in case or punctuation, like T and t, were taken for one"
_EVERY_TASK = (
    "a row that starts with `# ` could be dropped as a comment",
    "a JSON-lines file of one record could be read as the list inside it",
    'quotes escaped as \\", and the quotes of tab-separated text, could be misplaced or lost',
    "a set in a split's folder, or with a name like testA, could be left out or trained on",
)
_BY_TASK = {
    "federated": (
        _NAMES,
        "16-bit images lost their low byte; data.grey_range=0,65535 reads them so again",
        "paths of images, embedded images, vectors, categories and dates were read as text",
        "an identifier was an input, and a column that names each row's split was not followed",
        "a nearly empty column, and a class folder with a folder of images in it, were left out",
        _NUMBERS,
    ),
    "vqa": (
        _NAMES,
        "a list of answers in a cell of text, like `['yes', 'no']`, was one answer",
        "a choice that is an object was read with its keys and its id as text",
        "rows that a `split` column marks for validation or the test were trained on",
    ),
    "translation": (
        "IWSLT's tag lines were read as pairs, and sets in XML were left out",
        "a set named like wmttest2022 was trained on, and a table beside aligned files left out",
        "columns of languages, ids or URLs could be taken for sentences, and a header for a pair",
        "rows and tables in other languages, and one table in two formats, were all trained on",
        "files named like train.de-en.src were taken for the source, whichever language was asked",
        "only one of several references was scored, and segments were paired without their ids",
    ),
    "recommendation": (
        "asin was the item, and not parent_asin; data.item=asin reads it so again",
        "rows of equal time ignored a finer column, like timeframe; data.order=none does so again",
        "a line of a user and their items could be read as a user, an item and a rating",
    ),
}
_OWN_TASK = (
    _NAMES,
    "a list in Python's notation was one member",
    "text in Parquet and JSON lost its indentation and outer blanks",
    _NUMBERS,
)


class CorrectedError(UsageError):
    """A refusal that a stored run meets if its data was misread, before any fingerprint."""


def since(provenance: Mapping[str, str], task: str) -> str:
    """Name what has been corrected since a run began, to follow a message about its data."""
    if int(provenance.get(KEY, 1)) >= VERSION:
        return ""
    corrected = listing([*_BY_TASK.get(task, _OWN_TASK), *_EVERY_TASK])
    return (
        "\nIf the files are as they were, the run began on a misreading that raytrain has since "
        f"corrected:{corrected}\nThe run still predicts, and train.init_from starts from it."
    )
