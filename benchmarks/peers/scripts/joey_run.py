"""Train or decode with Joey NMT, from the weights of a raytrain Transformer.

    python joey_run.py train MULTI30K WEIGHTS VOCABULARY STEPS WARM_UP RATE
    python joey_run.py decode MULTI30K WEIGHTS VOCABULARY SENTENCES

It runs in Joey NMT's environment.
"""

import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import torch
from joey_settings import SPLITS, lines, settings, unpack
from joeynmt.config import parse_global_args, set_validation_args
from joeynmt.prediction import predict, prepare
from joeynmt.training import TrainManager
from safetensors.torch import load_file

FEED = {
    "feedforward.0": "feed_forward.layer_norm",
    "feedforward.1": "feed_forward.pwff_layer.0",
    "feedforward.3": "feed_forward.pwff_layer.3",
}
STACKS = {
    ("source", "encoder"): {"attention_norm": "layer_norm", "attention": "src_src_att", **FEED},
    ("target", "decoder"): {
        **{"attention_norm": "x_layer_norm", "attention": "trg_trg_att"},
        **{"cross_norm": "dec_layer_norm", "cross": "src_trg_att", **FEED},
    },
}
PROJECTIONS = {"query": ["q_layer"], "key_value": ["k_layer", "v_layer"], "out": ["output_layer"]}


def _names(key: str) -> list[str]:
    """Return Joey NMT's names for one of raytrain's tensors, which may stack two."""
    stack, *path, kind = key.split(".")
    [(theirs, parts)] = [(to, parts) for (own, to), parts in STACKS.items() if own == stack]
    if path == ["norm"]:
        return [f"{theirs}.layer_norm.{kind}"]
    layer = f"{theirs}.layers.{path[1]}"
    if path[-1] in PROJECTIONS:
        return [f"{layer}.{parts[path[2]]}.{name}.{kind}" for name in PROJECTIONS[path[-1]]]
    return [f"{layer}.{parts['.'.join(path[2:])]}.{kind}"]


def take_weights(model: Any, path: str, pieces: list[str]) -> None:
    ours = load_file(path)
    table = ours.pop("embedding.weight")[: len(pieces)]
    table = table[torch.tensor([model.trg_vocab.lookup(each) for each in pieces]).argsort()]
    tied = ("src_embed.lut.weight", "trg_embed.lut.weight", "decoder.output_layer.weight")
    state = dict.fromkeys(tied, table)
    for key, value in ours.items():
        names = _names(key)
        state |= dict(zip(names, value.chunk(len(names)), strict=True))
    waves = model.encoder.pe.pe  # raytrain has all sines first, and then all cosines
    waves = torch.cat([waves[..., 0::2], waves[..., 1::2]], 2)
    model.load_state_dict(state | {"encoder.pe.pe": waves, "decoder.pe.pe": waves})


class Timed(TrainManager):
    """Notes when each step begins, and how many target tokens came before it."""

    marks: list[tuple[float, int]]

    def _train_step(self, batch: Any) -> Any:
        self.marks.append((time.time(), self.stats.total_tokens))
        return super()._train_step(batch)


@torch.no_grad()
def perplexity(model: Any, data: Any) -> float:
    model.eval().loss_function = ("crossentropy", 0.0)
    marks = {"eos_index": model.eos_index, "pad_index": model.pad_index}
    batches = data.make_iter(batch_size=64, device=torch.device("cpu"), **marks)
    sums = [(model(return_type="loss", **vars(b))[0].item(), b.ntokens) for b in batches]
    return math.exp(sum(loss for loss, _ in sums) / sum(tokens for _, tokens in sums))


def train(args: Any, model: Any, splits: list[Any], warm_up: int) -> dict[str, Any]:
    trainer = Timed(
        **{"model": model, "model_dir": args.model_dir, "device": args.device, "n_gpu": 0},
        **{"rank": 0, "num_workers": 0, "autocast": args.autocast, "seed": args.seed},
        **{"train_args": args.train, "dev_args": set_validation_args(args.test)},
    )
    trainer.marks = []
    trainer.train_and_validate(*splits[:2])
    (start, before), (end, after) = trainer.marks[warm_up], trainer.marks[-1]
    return {"speed": (after - before) / (end - start), "perplexity": perplexity(model, splits[1])}


def decode(args: Any, model: Any, data: Any) -> dict[str, Any]:
    start = time.time()
    found = predict(model, data, args.device, 0, args=args.test, autocast=args.autocast)[2]
    return {"seconds": time.time() - start, "hypotheses": found}


def main(mode: str, data: str, weights: str, vocabulary: str, count: str, *more: str) -> None:
    work = Path.cwd()
    pieces, config = unpack(Path(data), work, Path(vocabulary)), settings(work, Path(vocabulary), 1)
    if mode == "train":
        constant = {
            "scheduling": "exponential",
            "decrease_factor": 1.0,
            "learning_rate": float(more[1]),
        }
        config["training"] |= {"updates": int(count), "clip_grad_norm": 1.0, **constant}
    else:
        config["testing"] |= {"eval_metrics": [], "generate_unk": False}
        for path in work.glob(f"{SPLITS['test']}.*"):
            path.write_text("\n".join(lines(path)[: int(count)]) + "\n", encoding="utf-8")
    (work / "model").mkdir()
    args = parse_global_args(config)
    model, *splits = prepare(args, 0, "train")
    take_weights(model, weights, pieces)
    result = train(args, model, splits, int(more[0])) if more else decode(args, model, splits[2])
    Path("result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
