"""The default Transformer beside Joey NMT, on Multi30k. Both start from the same weights."""

from pathlib import Path

import sacrebleu
from common import RAYTRAIN, Measured, measure, submit

from peers.environments import CACHE, UNPICKLE, python_of, script
from peers.record import Bench, Comparison, Side, points, times_of
from peers.scripts.joey_settings import SPLITS, lines
from raytrain.runs.run import RunDir

MULTI30K = "task=translation data.source=en data.target=de"
HOME = CACHE / "translator"
RUN = HOME / "runs" / "multi30k"
VOCABULARY = RUN / "assets" / "sentencepiece.model"
RATE = 1e-4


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


def training(bench: Bench) -> Comparison:
    steps, warm_up = bench.size(24, 3), bench.size(4, 1)
    peer = _joey(bench, "train", steps, warm_up, RATE)
    recipe = f"train.batch_size=128 optim.lr={RATE} optim.schedule=constant optim.warmup=0"
    length = f"train.steps={steps * bench.size(3, 1)} train.eval_every={steps} train.log_every=1"
    ours = submit(
        bench.work,
        f"{MULTI30K} {recipe} {length} decode.beam=1",
        *(f"data.path={bench.data / 'multi30k'}", f"data.vocabulary={VOCABULARY}"),
        f"train.init_from={trained(bench)}",
    )
    speeds, ends = points(ours, "perf/tokens_per_s"), times_of(ours, "train/loss")
    # A step that follows a validation is left out, as is the warm-up.
    seconds = {n: ends[n] - ends[n - 1] for n in ends if n > warm_up and (n - 1) % steps}
    speed = sum(speeds[n] * seconds[n] for n in seconds) / sum(seconds.values())
    return Comparison(
        Side(peer.result["speed"], peer.megabytes, f"{peer.result['perplexity']:.2f}"),
        Side(speed, ours.megabytes, f"{points(ours, 'val/perplexity')[steps]:.2f}"),
        f"validation perplexity after {steps} steps",
    )


def _predict(bench: Bench, sources: list[str]) -> Measured:
    (path := bench.work / "sources.txt").write_text("\n".join(sources) + "\n", encoding="utf-8")
    threads = f"train.threads={bench.cores}"
    return measure(bench.work, "raytrain", RAYTRAIN, "predict", RUN, path, threads)


def beam(bench: Bench) -> Comparison:
    count = bench.size(1000, 20)
    sources, references = (
        lines(bench.data / "multi30k" / f"{SPLITS['test']}.{language}.gz")[:count]
        for language in ("en", "de")
    )
    peer = _joey(bench, "decode", count)
    start = min(_predict(bench, sources[:1]).seconds for _ in range(bench.size(2, 1)))
    ours = _predict(bench, sources)
    theirs, own = (
        f"{sacrebleu.corpus_bleu(each, [references]).score:.1f}"
        for each in (peer.result["hypotheses"], lines(ours.folder / "stdout"))
    )
    return Comparison(
        Side(peer.result["seconds"], peer.megabytes, theirs),
        Side(ours.seconds - start, ours.megabytes, own),
        "test BLEU",
    )
