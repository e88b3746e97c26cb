"""Run a benchmark. docs/benchmarks.md has the figures and their methods.

bench.py NAME [OPTION…]               `bench.py NAME --help` lists its options
bench.py [ROW…] [--smoke] [--update]  the same as `bench.py peers …`
"""

import argparse
import signal
import sys
from importlib import import_module
from types import ModuleType

BENCHMARKS = {
    "peers": ("peers.compare", "speed beside each field's fastest and best-known tools"),
    "recbole": ("peers.recbole", "RecBole's split of MovieLens-100k, and its scores"),
    "joey": ("peers.joey", "Joey NMT's BLEU on Multi30k"),
    "gpu": ("speed.gpu", "steps beside a bare loop, and whole runs, on one GPU"),
    "growth": ("speed.growth", "time and memory at ten times the data"),
    "tables": ("speed.tables", "preparing ten million interactions, and tables of 3 GB"),
    "catalogue": ("speed.catalogue", "a BPR step among 100,000 and a million items"),
    "loaders": ("speed.loaders", "a slow data set on 0 to 8 loader processes"),
    "planted": ("speed.planted", "`raytrain profile` on three planted causes, and its advice"),
    "dropout": ("speed.dropout", "a step with dropout seeded by example, and by micro-batch"),
    "scale": ("speed.scale", "steps, saves, `sync` and `compare` at ten times the history"),
    "overheads": ("speed.overheads", "the cost of a bad MLflow server, and of a large checkpoint"),
    "starts": ("speed.starts", "two workers' start beside Lightning, in a search, after a kill"),
    "search": ("speed.search", "the cost and the gain of `raytrain tune`"),
    "federated-rounds": ("speed.federated_rounds", "a round among 100 and 10,000 clients"),
    "vqa": ("quality.vqa", "VQA accuracy, with ablations"),
    "vqa-full-size": ("quality.vqa_full_size", "one step of the full-size LRCE"),
    "multi30k": ("quality.multi30k", "BLEU under Multi30k's published protocol"),
    "recommendation": ("quality.recommendation", "each recommender's test scores"),
    "ranx": ("quality.ranx_check", "a run's ranking metrics beside ranx's"),
    "federated": ("quality.federated", "federated accuracy on real data"),
    "federated-compare": ("quality.federated_compare", "the twelve algorithms on Fashion-MNIST"),
    "federated-privacy": (
        "quality.federated_privacy",
        "Fashion-MNIST at ε of 2 and 8, and without",
    ),
    "crashes": ("reliability.crashes", "one run, killed thirty times"),
    "memory": ("reliability.memory", "train.micro_batches=auto under a memory cap"),
    "sharding": ("reliability.sharding", "FSDP's memory, GPT-2 in shards, and HSDP on two nodes"),
    "cluster": ("reliability.cluster", "an elastic run, refusals and a queue on two nodes"),
    "queue": ("reliability.queueing", "five detached runs beside one in the foreground"),
    "streaming": ("reliability.streaming", "shards of five times the cache, from S3 to two nodes"),
    "slurm": ("reliability.slurm", "a time limit and a requeue under a real Slurm"),
    "use": ("reliability.use", "each task from training to a served model"),
}
"""Each one's module, which has `options(parser)` and `run(args)`. `run` returns False on a failure.

Only the chosen module is imported, because a child's peak memory starts from its parent's.
"""


def listing() -> str:
    lines, folder = [], ""
    for name, (module, what) in BENCHMARKS.items():
        if folder != (folder := module.partition(".")[0]):
            lines.append(f"\n{folder}/")
        lines.append(f"  {name:<19}{what}")
    return "\n".join(lines).strip()


def parse(given: list[str]) -> tuple[ModuleType, argparse.Namespace]:
    """Return the benchmark and its options, whose `refuse(message)` exits as a usage error."""
    name, *rest = given if given and given[0] in BENCHMARKS else ["peers", *given]
    module = import_module(BENCHMARKS[name][0])
    parser = argparse.ArgumentParser(
        f"bench.py {name}",
        description=module.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    module.options(parser)
    parser.set_defaults(refuse=parser.error)
    return module, parser.parse_intermixed_args(rest)


def main(given: list[str]) -> int:
    if given[:1] in (["-h"], ["--help"], ["--list"]):
        print(listing() if given[0] == "--list" else f"{__doc__}\n{listing()}")
        return 0
    module, args = parse(given)
    return int(module.run(args) is False)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the running command is ended
    sys.exit(main(sys.argv[1:]))
