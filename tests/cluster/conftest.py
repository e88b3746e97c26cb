import harness
import psutil
import pytest


@pytest.fixture(scope="module")
def spared():
    """The ids of servers that outlive a test, and so are not its strays; nor is what they start."""
    ids, strays = set(), harness.strays

    def others():
        return [each for each in strays() if not ids & {each.pid, *_ancestors(each)}]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(harness, "strays", others)
        yield ids


def _ancestors(process):
    try:
        return [parent.pid for parent in process.parents()]
    except psutil.Error:
        return []
