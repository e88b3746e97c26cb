"""Fashion-MNIST with client-level privacy and without, beside the two baselines."""

import argparse

from common import add_fashion_mnist, output, raytrain, scratch_home

COMMON = (
    "task=federated train.threads=1 model.name=logreg federated.loss=cross_entropy "
    "federated.clients=3000 federated.sampled=150 federated.local_steps=4 train.batch_size=8 "
    "optim.lr=0.03 optim.weight_decay=0 optim.schedule=linear train.steps=200 train.eval_every=200"
)
"""The one validation is at the end, so no checkpoint is chosen."""
JOBS = {
    "open": "federated.algorithm=fedavg federated.sampling=poisson",
    "epsilon-8": "federated.dp_epsilon=8 federated.dp_clip=0.1",
    "epsilon-2": "federated.dp_epsilon=2 federated.dp_clip=0.1",
    "centralised": "federated.algorithm=centralised",
    "local-only": "federated.algorithm=local_only",
}
SEEDS = 3


def options(parser: argparse.ArgumentParser) -> None:
    add_fashion_mnist(parser)


def run(args: argparse.Namespace) -> None:
    with scratch_home():
        names = {
            f"{job}-{seed}": f"{JOBS[job]} seed={seed}" for job in JOBS for seed in range(SEEDS)
        }
        for name, settings in names.items():
            given = [*f"{COMMON} {settings}".split(), f"data.path={args.fashion_mnist}"]
            ended = raytrain("submit", *given, "--name", name)
            spent = ended["metrics"].get("train/epsilon")
            print(name, spent or "", ended["protocol"].get("privacy", ""), flush=True)
        print(output("compare", *names, "--significance", "--format", "markdown"))
