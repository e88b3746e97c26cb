"""The four promises as a pytest suite, for a task of your own. It needs pytest.

from raytrain.testing import Promises

class TestMine(Promises):
    task = "mine.py"
"""

import pytest

pytest.register_assert_rewrite("raytrain.testing.promises")

from raytrain.testing.promises import Case, Promises  # noqa: E402 (only after the line above)

__all__ = ["Case", "Promises"]
