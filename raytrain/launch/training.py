"""The call that a launcher makes on each rank of a run."""

from contextlib import suppress

from raytrain.engine.group import RankInfo
from raytrain.engine.job import Job
from raytrain.engine.worker import run_worker
from raytrain.inference import model_info
from raytrain.runs.attempt import Heartbeat
from raytrain.runs.journal import EVENTS, Tail, note
from raytrain.settings import opening


def train(job: Job, rank_info: RankInfo) -> Heartbeat:
    """Run the worker. Rank 0 warns of the undeclared files that the task reads, each once a run."""

    def warn(text: str) -> None:
        if rank_info.rank == 0:
            with suppress(OSError):
                events = Tail(job.attempt.run, EVENTS).read()
                told = {each["text"] for each in events if opening.DECLARE in each["text"]}
                if text not in told and len(told) < opening.MOST_NAMED:
                    note(job.attempt.run, text, "warning")

    with opening.reported_to(warn):
        return run_worker(job, rank_info, model_info.record)
