"""Ray and MLflow are installed by default, and one worker or torchrun needs neither."""

from importlib.util import find_spec

from raytrain.errors import UsageError

NAMES = {"ray": "Ray", "mlflow": "MLflow", "boto3": "boto3"}


def installed(package: str) -> bool:
    """Whether a package is there. It is not imported, which would take seconds."""
    return find_spec(package) is not None


def require(package: str, purpose: str, otherwise: str = "") -> None:
    if not installed(package):
        raise UsageError(
            f"{purpose} needs {NAMES[package]}, which is not installed. `pip install .` in "
            f"raytrain's folder adds it. {otherwise}".rstrip()
        )
