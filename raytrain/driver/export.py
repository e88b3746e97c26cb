"""Exporting a run's model, in any of the formats."""

from pathlib import Path

from raytrain.errors import UsageError, quote
from raytrain.inference import ctranslate2, huggingface
from raytrain.inference.model import Changes
from raytrain.runs.run import RunDir
from raytrain.tracking import export as mlflow_export


def export(
    run: RunDir,
    folder: Path,
    form: str,
    changes: Changes = None,
    checkpoint: str | int = "best",
    quantization: str | None = None,
) -> list[str]:
    """Return what the user should know about it."""
    if form == "ctranslate2":
        return ctranslate2.export(run, folder, changes, checkpoint, quantization)
    if quantization:
        raise UsageError(f"--quantization is for --format ctranslate2, and not for {form}.")
    if form == "huggingface":
        return huggingface.export(run, folder, changes, checkpoint)
    if form != "mlflow":
        raise UsageError(f"format={quote(form)}: expected mlflow, huggingface or ctranslate2.")
    mlflow_export.export(run, folder, changes, checkpoint)
    return []
