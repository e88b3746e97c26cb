"""The rows with their targets, and the table that they make."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from peers.record import Bench, Comparison
from peers.rows import federated, overheads, recommendation, translation, video

START, END = "<!-- make bench -->", "<!-- end of make bench -->"
HEAD = ("Work", "Peer", "Its figure", "raytrain", "Ratio", "Target", "Quality", "Peak MB")


class Row(NamedTuple):
    work: str
    peer: str
    compare: Callable[[Bench], Comparison]
    faster: float = 0
    """The target, as how many times as fast raytrain must be."""
    at_most: float = 0
    """Or as the most time that it may take: a share of the peer's or, with no peer, seconds."""
    unit: str = "s"


def _epoch(name: str, epochs: int, faster: float, more: str = "") -> Row:
    compare = partial(recommendation.epoch, model=name, epochs=epochs, more=more)
    return Row(f"{name}, an epoch with validation", "RecBole", compare, faster)


def _step(name: str, steps: int, ray: bool = True, repeats: int = 1) -> Row:
    compare = partial(overheads.step, task=name.lower(), steps=steps, ray=ray, repeats=repeats)
    work = f"A step of the {name} model{'' if ray else ', without Ray'}"
    return Row(work, "bare DDP", compare, at_most=1.05)


def _start(workers: int, repeats: int, peer: str, at_most: float) -> Row:
    compare = partial(overheads.start, workers=workers, repeats=repeats)
    work = f"Command to first step, {workers} worker{'s' * (workers > 1)}"
    return Row(work, peer, compare, at_most=at_most)


def _gowalla(work: str, part: str, faster: float) -> Row:
    return Row(work, "implicit", partial(recommendation.gowalla, part=part), faster)


def _beam(name: str, peer: str, faster: float = 0) -> Row:
    return Row("Beam 5, 1,000 sentences", name, partial(translation.beam, peer=peer), faster)


ROWS = {
    "als": _gowalla("Gowalla, four steps of ALS", "fit", 1),
    "ranking": _gowalla("Ranking all items for Gowalla's users", "ranking", 1.5),
    "sasrec": Row("SASRec, to validation NDCG@10 0.098", "RecTools", recommendation.sasrec, 5),
    "bpr": _epoch("BPR", 40, 4),
    "lightgcn": _epoch("LightGCN", 10, 3, "model.l2=1e-5"),
    "neumf": _epoch("NeuMF", 8, 3, "train.batch_size=1024"),
    "fedavg-pfl": Row("A FedAvg round", "pfl", partial(federated.fedavg, peer="pfl"), 5),
    "fedavg": Row("A FedAvg round", "Flower", partial(federated.fedavg, peer="flower"), 12),
    "transformer-eole": Row("Transformer", "Eole", translation.from_scratch, 2, unit="tokens/s"),
    "transformer": Row("Transformer", "Joey NMT", translation.training, 4, unit="tokens/s"),
    "beam-ctranslate2": _beam("CTranslate2", "float32", 1),
    "beam-int8": _beam("CTranslate2 in int8", "int8"),
    "beam": _beam("Joey NMT", "joey", 5),
    "tiny-step": Row(
        "A step of `raytrain new`'s model", "Lightning", overheads.tiny_step, at_most=1
    ),
    "clips": Row("Loading an epoch of MSVD", "decoding each", video.loading, 10),
    "vqa-step": _step("VQA", 200, repeats=3),
    "vqa-step-torchrun": _step("VQA", 200, ray=False, repeats=3),
    "translation-step": _step("translation", 100, repeats=3),
    "start-1": _start(1, 3, "torchrun", 1.3),
    "start-2": _start(2, 3, "TorchTrainer", 0.7),
    "help": Row("`raytrain --help`", "", overheads.help_text, at_most=0.3),
}


def _figure(side: Mapping[str, Any] | None, unit: str) -> str:
    if side is None:
        return ""
    value = side["figure"]
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:#.3g} {unit}"


def _result(row: Row, peer: Mapping[str, Any] | None, ours: Mapping[str, Any]) -> list[str]:
    if peer is None:
        ratio, target, met = "", f"at most {row.at_most} s", ours["figure"] <= row.at_most
    else:
        share = (ours["figure"] / peer["figure"]) ** (1 if row.unit == "s" else -1)
        if not (row.faster or row.at_most):
            return [f"{1 / share:.1f}×", ""]
        if row.faster:
            ratio, target, met = f"{1 / share:.1f}×", f"{row.faster}×", 1 / share >= row.faster
        else:
            ratio, target = f"{share:.2f} of its time", f"at most {row.at_most}"
            met = share <= row.at_most
    return [ratio, f"{target}: {'met' if met else '**missed**'}"]


def line(name: str, result: Mapping[str, Any]) -> str:
    row = ROWS[name]
    cells = [row.work + " †" * result.get("apart", False), row.peer]
    if "error" in result:
        cells += ["", "**failed**", "", "", "", ""]
    else:
        sides = [result["peer"], result["raytrain"]]
        quality = " / ".join(side["quality"] for side in sides if side and side["quality"])
        cells += [*(_figure(side, row.unit) for side in sides), *_result(row, *sides)]
        cells.append(quality and f"{quality} {result['quality']}")
        cells.append(" / ".join(f"{side['megabytes']:,.0f}" for side in sides if side))
    return f"| {' | '.join(cells)} |"


def table(results: Mapping[str, Any]) -> str:
    rows = results["rows"]
    lines = [f"| {' | '.join(HEAD)} |", "|---" * len(HEAD) + "|"]
    lines += [line(name, rows[name]) for name in ROWS if name in rows]
    apart = " † marks a row that was run again later." * any("apart" in r for r in rows.values())
    return "\n".join([*lines, "", f"{results['machine']}{apart}"])


def placed(page: str, text: str) -> str:
    """Return the page with `text` between its markers."""
    before, _, rest = page.partition(START)
    if END not in rest:
        raise ValueError(f"The page lacks {START} and {END}.")
    return f"{before}{START}\n\n{text}\n\n{rest[rest.index(END) :]}"
