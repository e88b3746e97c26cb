"""Copying a run's metrics into TensorBoard events."""

from raytrain.runs.journal import METRICS, Tail, metrics_of
from raytrain.runs.run import Run


class Board:
    """Writes the whole journal anew, so that a resumed run has one point per step here too."""

    def __init__(self, run: Run) -> None:
        from tensorboardX import SummaryWriter

        folder = run.folder / "tensorboard"
        folder.remove()
        self.writer = SummaryWriter(str(folder.path), flush_secs=5)
        self.tail = Tail(run.folder, METRICS)

    def push(self) -> None:
        for record in self.tail.read():
            for key, value in metrics_of(record).items():
                self.writer.add_scalar(key, value, record["step"], record["time"])

    def close(self) -> None:
        self.push()
        self.writer.close()
