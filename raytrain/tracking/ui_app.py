"""The server of `raytrain ui`: MLflow's own, whose pages are those for training at first.

The UI keeps that choice only in the browser. A link's query holds until the first click, and a
run's page is then one of those for LLM traces, half covered by an assistant:
https://github.com/mlflow/mlflow/tree/v3.18.2/mlflow/server/js
"""

import json
from pathlib import Path
from typing import Any

NAME = "raytrain"
"""In the entry-point group `mlflow.app`."""
DEFAULTS = {
    "mlflow.workflowType": "machine_learning",
    "mlflow.assistant.fab.autoOpenedOnFirstLoad": True,
}
"""Entries of the browser's local storage. What the user has chosen there stays."""


def _script() -> str:
    entries = json.dumps([[f"{key}_v1", json.dumps(value)] for key, value in DEFAULTS.items()])
    each = "if (localStorage.getItem(key) === null) localStorage.setItem(key, value);"
    return f"<script>for (const [key, value] of {entries}) {each}</script>"


def create_app() -> Any:
    from flask import request
    from mlflow.server import app as pages
    from mlflow.server.fastapi_app import app

    @pages.before_request
    def start_page() -> str | None:
        index = Path(pages.static_folder or "", "index.html")
        if request.path != "/" or not index.exists():
            return None
        return index.read_text().replace("<head>", f"<head>{_script()}", 1)

    return app
