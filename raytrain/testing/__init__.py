"""The four promises as a pytest suite, for a task of your own. It needs pytest.

from raytrain.testing import Promises

class TestMine(Promises):
    task = "mine.py"
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raytrain.testing.promises import Case, Promises

__all__ = ["Case", "Promises"]


def __getattr__(name: str) -> Any:
    """Import the suite on first use: `selftest` needs the rest without pytest."""
    if name not in __all__:
        raise AttributeError(f"module 'raytrain.testing' has no attribute {name!r}")
    import pytest

    pytest.register_assert_rewrite("raytrain.testing.promises")
    from raytrain.testing import promises

    return getattr(promises, name)
