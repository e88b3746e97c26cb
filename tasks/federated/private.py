"""Planning a private run: what its analysis covers, and the rounds that its budget pays for."""

from raytrain.errors import UsageError

from .config import FederatedConfig, Federation
from .training.algorithms import ALGORITHMS
from .training.privacy import Budget, usual_delta

COVERED = [name for name, rules in ALGORITHMS.items() if rules.can_be_private]
ACCOUNTED = ("dp_epsilon", "dp_delta", "dp_rounds", "sampled", "clients")


def check_covered(config: FederatedConfig) -> None:
    """The model must be chosen."""
    settings = config.federated
    changing = [key.partition(".")[2] for key in config.until]
    for key in (key for key in changing if key.removeprefix("federated.") in ACCOUNTED):
        if settings.dp_epsilon or key == "federated.dp_epsilon":
            raise UsageError(f"{key} cannot change within a run: ε is counted from round 1.")
    refusals = {
        f"federated.algorithm={settings.algorithm}": (
            settings.algorithm not in COVERED,
            f"a client may send only its change, and keep nothing. Use {', '.join(COVERED)}",
        ),
        f"federated.sampling={settings.sampling}": (
            settings.sampling != "poisson",
            "the accountant assumes federated.sampling=poisson",
        ),
        "federated.weighting=examples": (
            settings.weighting == "examples",
            "the noise hides clients of equal weight",
        ),
        "model.norm=batch": (
            config.model.norm == "batch" and config.model.name.startswith("resnet"),
            "BatchNorm's statistics would be sent without noise. Use model.norm=group",
        ),
    }
    for given, (refused, reason) in refusals.items():
        if refused and settings.dp_epsilon:
            raise UsageError(f"federated.dp_epsilon does not cover {given}: {reason}.")


def filled(settings: Federation, clients: int, rounds: int) -> dict[str, float]:
    """Return the settings that a private run records. Refuses more rounds than it has paid for."""
    if settings.dp_rounds and rounds > settings.dp_rounds:
        raise UsageError(
            f"{rounds:,} rounds would pass the privacy budget: federated.dp_epsilon="
            f"{settings.dp_epsilon:g} is spent after federated.dp_rounds={settings.dp_rounds}. "
            "Only a new run can spread it over more rounds, with a higher federated.dp_rounds."
        )
    if settings.dp_delta and settings.dp_delta * clients >= 1:
        raise UsageError(
            f"federated.dp_delta={settings.dp_delta:g} protects nobody among {clients:,} clients. "
            f"It should be far below 1 / {clients:,}."
        )
    delta = settings.dp_delta or usual_delta(clients)
    return {"dp_delta": delta, "dp_rounds": settings.dp_rounds or max(1, rounds)}


def describe(settings: Federation, clients: int) -> str:
    budget = Budget(settings, clients)
    return (
        f"ε = {settings.dp_epsilon:g} at δ = {budget.delta:g} for each client, over "
        f"{settings.dp_rounds:,} rounds: sampling rate {budget.rate:.6g}, noise multiplier "
        f"{budget.multiplier:.6g}, clip {settings.dp_clip:g}, Rényi accountant"
    )
