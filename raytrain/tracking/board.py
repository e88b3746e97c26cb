"""Copying a run's metrics into TensorBoard events."""

import tempfile
from pathlib import Path

from raytrain.runs.journal import METRICS, Tail, all_metrics_of
from raytrain.runs.run import RunDir


class TensorBoardWriter:
    """Writes the whole journal anew, so that a resumed run has one point per step here too.

    A run in S3 gets the events when it ends.
    """

    def __init__(self, run: RunDir) -> None:
        self.folder = run.folder / "tensorboard"
        self.tail = Tail(run.folder, METRICS)
        self._begin()

    def _begin(self) -> None:
        from tensorboardX import SummaryWriter

        self.folder.remove()
        self._draft = None if self.folder.on_disk else tempfile.TemporaryDirectory()
        where = self._draft.name if self._draft else str(self.folder.path)
        self.writer = SummaryWriter(where, flush_secs=5)

    def push(self) -> None:
        records = self.tail.read()
        if self.tail.rewritten:
            self.tail.rewritten = False
            self.writer.close()
            self._begin()
        for record in records:
            for key, value in all_metrics_of(record).items():
                self.writer.add_scalar(key, value, record["step"], record["time"])

    def close(self) -> None:
        self.push()
        self.writer.close()
        if self._draft:
            with self._draft as name:
                self.folder.create({file.name: file.read_bytes() for file in Path(name).iterdir()})
