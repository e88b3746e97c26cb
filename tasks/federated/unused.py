"""Settings that a run is given and has no use for."""

from collections.abc import Iterator

from .config import FederatedConfig
from .training.algorithms import ALGORITHMS


def _uses(config: FederatedConfig) -> dict[str, dict[str, bool]]:
    """For each choice, the settings that depend on it, and whether this run reads them."""
    settings, model = config.federated, config.model.name
    rules = ALGORITHMS[settings.algorithm]
    server = ("federated.server_lr", "federated.server_eps", "optim.betas")
    storage = ("federated.memory_mb", "federated.spill_to")
    recurrent = ("cell", "pooling", "embedding", "head_width", "linear_head")
    return {
        f"federated.algorithm={settings.algorithm}": {
            "federated.clip": rules.clips is not None,
            "federated.mu": rules.drift == "proximal",
            "federated.init_variates": rules.drift == "remembered",
            **dict.fromkeys(server, rules.server is not None),
            **dict.fromkeys(storage, rules.drift in ("fresh", "remembered")),
        },
        f"federated.sampling={settings.sampling}": {
            "federated.block": settings.sampling == "periodic",
            "federated.period": settings.sampling == "periodic",
            "federated.sampling_alpha": settings.sampling in ("dirichlet", "target"),
        },
        f"federated.partition={settings.partition}": {
            "federated.alpha": settings.partition == "dirichlet",
            "federated.heterogeneity": settings.partition == "heterogeneity",
        },
        f"model.name={model}": {
            "model.width": model in ("mlp", "cnn", "rnn"),
            "model.layers": model == "mlp",
            **{f"model.{name}": model == "rnn" for name in recurrent},
        },
    }


def unused_settings(config: FederatedConfig) -> Iterator[str]:
    """Warn of each that differs from its default. The partition and the model must be chosen."""
    for choice, uses in _uses(config).items():
        for key, used in uses.items():
            group, name = key.split(".")
            section = getattr(config, group)
            if not used and getattr(section, name) != type(section).model_fields[name].default:
                yield f"{key} has no effect with {choice}."
