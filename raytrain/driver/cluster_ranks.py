"""What a cluster's workers run for `evaluate` and `predict`.

Rank 0 does what the command does on one machine, and sends the head what that would show and write.
Meanwhile each other rank gets the data onto its own node, and then assists.
"""

import io
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import closing, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, cast

import torch

from raytrain.config import TrainConfig
from raytrain.driver import evaluate, predict
from raytrain.driver.ranks import assist
from raytrain.driver.reporter import Printer, Reporter
from raytrain.engine.group import RankInfo
from raytrain.engine.job import PREPARING
from raytrain.engine.monitor.failures import lost_contact
from raytrain.errors import RaytrainError
from raytrain.inference.evaluate import SplitView
from raytrain.launch.cluster import mailbox, uploads
from raytrain.launch.local import LocalLauncher
from raytrain.launch.request import LaunchRequest
from raytrain.launch.resources import Placement, Resources, count
from raytrain.runs import home
from raytrain.runs.journal import Level
from raytrain.storage import download, s3
from raytrain.storage.s3_folder import folder_at

BYSTANDER_S = 90.0
"""A rank that has lost contact waits so long for Ray to report the one at fault, and end it."""


class Work(ABC):
    """One command's work. It is pickled."""

    @abstractmethod
    def lead(self, launcher: LocalLauncher, reporter: Reporter, output: IO[bytes]) -> Any:
        """Be rank 0, and return a JSON value."""

    @abstractmethod
    def prepare(self) -> SplitView | None:
        """On another rank: get what this node needs, and return any split to evaluate."""


@dataclass(frozen=True)
class Evaluation(Work):
    run: str
    choice: evaluate.Choice

    def _choice(self) -> evaluate.Choice:
        data = self.choice.data
        return replace(self.choice, data=data and uploads.on_this_node(data))

    def lead(self, launcher: LocalLauncher, reporter: Reporter, output: IO[bytes]) -> Any:
        run = home.find(self.run)
        return evaluate.evaluate(run, self._choice(), launcher, reporter, time.time())

    def prepare(self) -> SplitView:
        return evaluate.view_of(home.find(self.run), self._choice(), Printer(quiet=True))


@dataclass(frozen=True)
class Prediction(Work):
    query: predict.Query
    source: str | None
    places: Mapping[str, str]
    """Of the files that the user has named, INPUT among them."""

    def _path(self) -> Path | None:
        return s3.parse(uploads.on_this_node(self.places[self.source])) if self.source else None

    def lead(self, launcher: LocalLauncher, reporter: Reporter, output: IO[bytes]) -> None:
        if isinstance(path := self._path(), s3.S3Path):
            path = download.data(path, home.cache(), reporter.progress)
        copies = {name: uploads.on_this_node(place) for name, place in self.places.items()}
        alone = bool(self.source and uploads.is_upload(self.places[self.source]))
        query = replace(self.query, copies=copies, uploaded=alone)
        predict.predict(query, path, launcher, reporter, output)

    def prepare(self) -> None:
        """Only rank 0 reads the inputs, but any rank may open the media in their folder."""
        if isinstance(path := self._path(), s3.S3Path) and not s3.info(path).is_file:
            download.data(path, home.cache(), lambda *_: None)


class _Placed(Resources):
    """The head has fitted the workers to the cluster."""

    def __init__(self, placement: Placement) -> None:
        super().__init__(placement.workers)
        self._placement = placement

    def resize(self, workers: int, device: str) -> None:
        pass

    def place(self, train: TrainConfig) -> Placement:
        return self._placement


class _Started(LocalLauncher):
    """Rank 0's launcher. As under torchrun, the other ranks exist already."""

    def __init__(self, placement: Placement, info: RankInfo) -> None:
        super().__init__(_Placed(placement))
        self._info = info

    def start_peers(self, request: LaunchRequest) -> RankInfo:
        """Wait for their data, which may take longer than train.timeout."""
        assert self._info.store
        if others := [f"prepared/{rank}" for rank in range(1, request.workers)]:
            self._info.store.wait(others, PREPARING)
        return self._info

    def peer_error(self) -> None:
        time.sleep(BYSTANDER_S)


class _ToHead(Printer, io.TextIOBase):
    """A `Reporter`, and a stream for what a task prints."""

    def __init__(self, sender: mailbox.Sender) -> None:
        super().__init__(quiet=False)
        self._sender = sender

    def say(self, text: str, level: Level = "info") -> None:
        self._sender.send("say", text, level)

    def progress(self, label: str, done: int, total: int) -> None:
        self._sender.send("progress", label, done, total)

    def write(self, text: str) -> int:
        self._sender.send("printed", text)
        return len(text)


def _lead(work: Work, placement: Placement, folder: str, info: RankInfo) -> None:
    assert info.store
    with closing(mailbox.Sender(folder_at(s3.parse(folder)))) as sender:
        nodes = [info.store.get(f"node/{rank}").decode() for rank in range(placement.workers)]
        sender.send("nodes", nodes)
        head = _ToHead(sender)
        each = "a GPU" if placement.device == "cuda" else count(placement.threads, "CPU thread")
        head.say(
            f"Running on {count(len(nodes), 'worker')} with {each}{' each' * bool(nodes[1:])}, "
            f"on {count(len(set(nodes)), 'node')}."
        )
        with redirect_stdout(cast(IO[str], head)), redirect_stderr(cast(IO[str], head)):
            value = work.lead(_Started(placement, info), head, cast(IO[bytes], sender))
        sender.send("done", value)


def _follow(work: Work, placement: Placement, info: RankInfo) -> None:
    assert info.store
    try:
        view = work.prepare()
    except RaytrainError as error:
        raise type(error)(f"On {info.node}: {error}") from None
    info.store.set(f"prepared/{info.rank}", "")
    assist(placement.workers, placement.threads, view, info)


def run(work: Work, placement: Placement, folder: str, info: RankInfo) -> None:
    """The call of every rank. `folder` is the head's mailbox."""
    assert info.store
    if info.device.type == "cuda":
        torch.cuda.set_device(info.device)  # preparing may use it
    try:
        info.store.set(f"node/{info.rank}", info.node or "")
        if info.rank:
            _follow(work, placement, info)
        else:
            _lead(work, placement, folder, info)
    except RuntimeError as error:
        if lost_contact(error):
            time.sleep(BYSTANDER_S)
        raise
