"""The default Transformer beside Eole, CTranslate2 and Joey NMT, on Multi30k."""

import sys
from pathlib import Path
from statistics import mean

import sacrebleu
from common import RAYTRAIN, Measured, measure, output, submit

from peers.environments import CACHE, UNPICKLE, python_of, script
from peers.record import Bench, Comparison, Side, median_side, points, times_of
from peers.scripts.joey_settings import SPLITS, lines
from raytrain.runs.run import RunDir

MULTI30K = "task=translation data.source=en data.target=de"
HOME = CACHE / "translator"
RUN = HOME / "runs" / "multi30k"
VOCABULARY = RUN / "assets" / "sentencepiece.model"
RATE = 1e-4
RECIPE = "train.batch_size=128 optim.schedule=constant optim.warmup=0 train.log_every=1"


def trained(bench: Bench) -> Path:
    """Return the weights of four epochs, which are trained once and kept."""
    if not (RUN / "reports").exists():
        print(f"Training the model that both tools start from, into {HOME}", flush=True)
        new = [*MULTI30K.split(), f"data.path={bench.data / 'multi30k'}", "train.epochs=4"]
        line = ["resume", RUN.name] if RUN.exists() else ["submit", *new, "--name", RUN.name]
        measure(bench.work, "model", RAYTRAIN, *line, RAYTRAIN_HOME=str(HOME))
    if (best := RunDir(RUN).best()) is None:
        raise RuntimeError(f"{RUN} has no checkpoint. Remove it.")
    return best.weights


def _joey(bench: Bench, mode: str, *more: object) -> Measured:
    given = bench.data / "multi30k", trained(bench), VOCABULARY, *more
    command = python_of("joey"), script("joey_run"), mode, *given
    return measure(bench.work, "joey", *command, **UNPICKLE)


def _speed(ours: Measured, warm_up: int, validated_every: int) -> float:
    """A step that follows a validation is left out, as is the warm-up."""
    speeds, ends = points(ours, "perf/tokens_per_s"), times_of(ours, "train/loss")
    seconds = {n: ends[n] - ends[n - 1] for n in ends if n > warm_up and (n - 1) % validated_every}
    return sum(speeds[n] * seconds[n] for n in seconds) / sum(seconds.values())


def training(bench: Bench) -> Comparison:
    """Beside Joey NMT. Both start from the same weights."""
    steps, warm_up = bench.size(24, 3), bench.size(4, 1)
    peer = _joey(bench, "train", steps, warm_up, RATE)
    length = f"train.steps={steps * bench.size(3, 1)} train.eval_every={steps}"
    ours = submit(
        bench.work,
        f"{MULTI30K} {RECIPE} optim.lr={RATE} {length} decode.beam=1",
        *(f"data.path={bench.data / 'multi30k'}", f"data.vocabulary={VOCABULARY}"),
        f"train.init_from={trained(bench)}",
    )
    speed = _speed(ours, warm_up, steps)
    return Comparison(
        Side(peer.result["speed"], peer.megabytes, f"{peer.result['perplexity']:.2f}"),
        Side(speed, ours.megabytes, f"{points(ours, 'val/perplexity')[steps]:.2f}"),
        f"validation perplexity after {steps} steps",
    )


def from_scratch(bench: Bench) -> Comparison:
    """Beside Eole. The sides take turns, and each has its median."""
    steps, warm_up, multi30k = bench.size(60, 12), bench.size(4, 1), bench.data / "multi30k"
    trained(bench)
    command = python_of("eole"), script("eole_run"), multi30k, VOCABULARY, steps, warm_up
    job = f"{MULTI30K} {RECIPE} optim.lr=1e-3 train.steps={steps} data.val=none data.test=none"
    theirs, own = [], []
    for _ in range(bench.size(3, 1)):
        peer = measure(bench.work, "eole", *command)
        theirs.append(Side(peer.result["speed"], peer.megabytes, f"{peer.result['loss']:.2f}"))
        ours = submit(bench.work, job, f"data.path={multi30k}", f"data.vocabulary={VOCABULARY}")
        loss = mean(list(points(ours, "train/loss").values())[-10:])
        own.append(Side(_speed(ours, warm_up, steps), ours.megabytes, f"{loss:.2f}"))
    return Comparison(median_side(theirs), median_side(own), f"training loss after {steps} steps")


def beam(bench: Bench, peer: str) -> Comparison:
    """`peer` is joey, or the type of the weights in CTranslate2."""
    count, path = bench.size(1000, 20), bench.work / "sources.txt"
    sources, references = (
        lines(bench.data / "multi30k" / f"{SPLITS['test']}.{language}.gz")[:count]
        for language in ("en", "de")
    )
    path.write_text("\n".join(sources) + "\n", encoding="utf-8")
    trained(bench)
    if peer == "joey":
        theirs = _joey(bench, "decode", count)
    else:
        form = ["--format", "ctranslate2", *["--quantization", peer] * (peer != "float32")]
        output("export", RUN, *form, "-o", model := bench.work / peer)
        command = sys.executable, script("ctranslate2_run"), model, path, bench.cores
        theirs = measure(bench.work, "ctranslate2", *command)
    ours = measure(bench.work, "raytrain", sys.executable, script("predict_run"), RUN, path)

    def side(run: Measured) -> Side:
        bleu = sacrebleu.corpus_bleu(run.result["hypotheses"], [references]).score
        return Side(run.result["seconds"], run.megabytes, f"{bleu:.2f}")

    return Comparison(side(theirs), side(ours), "test BLEU")
