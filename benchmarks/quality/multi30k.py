"""Multi30k's published protocol: BLEU of lower-cased text that Moses has tokenised."""

import argparse
import gzip
from pathlib import Path

from common import add_data, cpu_seconds, raytrain, scratch_home
from sacremoses import MosesPunctNormalizer, MosesTokenizer

PROTOCOL = (
    "task=translation data.source=en data.target=de data.vocabulary_size=10000 "
    "score.tokenizer=none decode.beam=5"
)
RECIPES = {
    "short": "train.epochs=24 model.dropout=0.25 checkpoint.average=5",
    # Wu et al. (ACL 2021), about 140 epochs. Their layers are post-norm, and these are pre-norm.
    "published": "train.batch_tokens=8192 train.steps=8000 train.patience=10 model.dropout=0.3 "
    "optim.lr=0.005 optim.warmup=2000 optim.schedule=inverse_sqrt optim.weight_decay=0 "
    "train.clip_norm=25 checkpoint.average=10",
}


def tokenise(raw: Path, folder: Path) -> None:
    """Take the steps by which Multi30k's authors made their `.lc.norm.tok` files."""
    folder.mkdir()
    for language in ("en", "de"):
        normaliser, tokeniser = MosesPunctNormalizer(language), MosesTokenizer(language)
        for file in raw.glob(f"*.{language}.gz"):
            with gzip.open(file, "rt", encoding="utf-8", newline="\n") as lines:
                texts = (normaliser.normalize(line.lower()) for line in lines)
                tokens = [tokeniser.tokenize(text, escape=False) for text in texts]
            (folder / file.stem).write_text("".join(f"{' '.join(t)}\n" for t in tokens), "utf-8")


def options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="for `raytrain submit`")
    parser.add_argument("--recipe", choices=RECIPES, default="short")
    add_data(parser, "multi30k")


def run(args: argparse.Namespace) -> None:
    with scratch_home() as home:
        tokenise(args.data / "multi30k", home / "multi30k")
        settings = [*PROTOCOL.split(), *RECIPES[args.recipe].split(), *args.settings]
        ended = raytrain("submit", f"data.path={home / 'multi30k'}", *settings)
    scores = ended["metrics"]
    print(
        f"BLEU after {ended['steps']:,} steps: {scores['val_averaged/bleu']:.2f} on validation, "
        f"greedily, and {scores['test/bleu']:.2f} on test 2016, in {cpu_seconds() / 60:.0f} CPU-min"
    )
    print(ended["protocol"]["bleu"])
