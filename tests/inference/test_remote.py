"""The parts of `evaluate` and `predict` with --address that need no cluster."""

import base64
import io
import os
import pickle
from contextlib import closing
from pathlib import Path

import pytest
from harness import Quiet, raytrain, refused
from use_kit import run

from raytrain.cli.display.output import written
from raytrain.cli.remote import answers, inference
from raytrain.driver import on_cluster
from raytrain.errors import RaytrainError, UsageError
from raytrain.inference.model import SavedModel
from raytrain.inference.predict import _pickled
from raytrain.launch.base import Launcher
from raytrain.launch.cluster import log_stream, mailbox, probe, uploads
from raytrain.launch.request import LaunchResult
from raytrain.launch.resources import Resources
from raytrain.runs.attempt import Heartbeat
from raytrain.storage.local import Folder

NOWHERE = "http://bad address"  # refused as it is read, so nothing is contacted


def test_the_variable_leaves_a_run_that_opens_here_on_this_machine():
    line = f"predict {run('mine')} --x 1 --y 2"
    done = raytrain(line, RAYTRAIN_ADDRESS=NOWHERE)
    assert '"label"' in done.out and "runs here although RAYTRAIN_ADDRESS is set" in done.err
    for remote in (f"{line} --address '{NOWHERE}'", "predict other --x 1", "evaluate other"):
        refused(remote, "expected the URL of Ray's dashboard", RAYTRAIN_ADDRESS=NOWHERE)


def test_a_file_is_read_in_its_place_only_if_every_node_has_that_very_file(monkeypatch):
    monkeypatch.setattr(inference, "MAX_BYTES", 10)
    Path("small.txt").write_text("123456")
    Path("large.txt").write_text("1234567")
    users, files = inference._pack("small.txt", ["some words", "large.txt"])
    assert (list(users), files) == (["small.txt", "large.txt"], {"uploads/0/small.txt": b"123456"})

    def shared(path):
        return dict.fromkeys(("head", "node"), probe._sight(path))

    def head_only(path):
        return shared(path) | {"node": "nothing"}

    for name in users:
        assert uploads.locate(name, users, shared) == str(Path(name).absolute())
    assert uploads.locate("small.txt", users, head_only) == "uploads/0/small.txt"
    with pytest.raises(UsageError, match=r"large\.txt is over the 64 MB(.|\n)*node: nothing"):
        uploads.locate("large.txt", users, head_only)
    with pytest.raises(UsageError, match="Every node must be able to read absent"):
        uploads.locate("absent", users, shared)
    Path("small.txt").write_text("654321")  # the cluster's own, of the same name and size
    assert uploads.locate("small.txt", users, shared) == "uploads/0/small.txt"


def test_a_pipe_is_uploaded_up_to_the_limit(monkeypatch):
    def packed(data):
        reading, writing = os.pipe()
        with os.fdopen(reading, "rb"):
            os.write(writing, data), os.close(writing)
            return inference._pack(f"/dev/fd/{reading}", [])[1]

    monkeypatch.setattr(inference, "MAX_BYTES", 4)
    assert packed(b"1234") == {"uploads/0/input": b"1234"}
    with pytest.raises(UsageError, match=r"The pipe holds over .* or in S3"):
        packed(b"12345")


def test_answers_return_to_the_user_unless_the_head_has_their_folder(monkeypatch):
    sent, data = [], os.urandom(100_000)
    monkeypatch.setattr(log_stream, "send", lambda kind, text: sent.append(text))
    with inference._probe("out") as made, answers.destination("out", made) as file:
        file.write(data)
    assert (list(Path().iterdir()), Path("out").read_bytes(), sent) == ([Path("out")], data, [])

    monkeypatch.setattr(answers, "MAX_BYTES", len(data))
    with answers.destination("other", made) as file:  # the head does not find the probe
        file.write(data)
        with pytest.raises(UsageError, match="Give -o a file on a disk that the cluster has"):
            file.write(b"!")
    assert b"".join(map(base64.b64decode, sent)) == data and not Path("other").exists()


def test_the_mailbox_keeps_the_order_and_holds_only_what_is_unread(monkeypatch):
    monkeypatch.setattr(mailbox, "PART_BYTES", 10)
    lines, got = [b"%d\n" % number for number in range(200)], io.BytesIO()
    with mailbox.temporary() as folder:
        receiver = mailbox.Receiver(folder)
        with closing(mailbox.Sender(folder)) as sender:
            for line in lines:
                sender.write(line)
                got.writelines(data for data, _ in receiver.take())
                assert len(b"".join(lines[: int(line)])) - got.tell() < 10
        got.writelines(data for data, _ in receiver.take())
        assert (got.getvalue(), folder.names()) == (b"".join(lines), [])


class Broken(Launcher):
    """Its rank 0 sends some answers, and then the workers end like this."""

    def __init__(self, ended):
        super().__init__(Resources(2))
        self.ended = ended

    def start(self, request):
        with closing(mailbox.Sender(Folder(Path(request.call.arguments[-1])))) as sender:
            sender.send("nodes", ["head", "node"])
            sender.write(b"the first answers")

    def poll(self):
        return self.ended

    def close(self):
        pass


BAD_FILE = Heartbeat(0, 1, outcome="failed", reason="/job/uploads/0/input is empty.", exit_status=2)


@pytest.mark.parametrize(
    ("ended", "status", "words"),
    [
        (LaunchResult(deaths={1: "ActorDiedError"}), 1, "^Rank 1, on node, died"),
        (LaunchResult([BAD_FILE]), 2, "^standard input is empty"),
    ],
)
def test_workers_that_fail_leave_the_earlier_output_and_no_mailbox(ended, status, words, home):
    task = SavedModel.find(run("mine"), weights=False).task
    workers = on_cluster._Workers(Broken(ended), task, Quiet, {"-": "uploads/0/input"})
    Path("out").write_text("earlier")
    with pytest.raises(RaytrainError, match=words) as raised, written("out") as file:
        workers.run(None, file)
    assert raised.value.exit_status == status
    assert [each.read_text() for each in Path().iterdir()] == ["earlier"]
    assert not list(home.glob(".mailbox*"))


def test_fetched_media_are_found_in_the_cache_of_the_node_that_answers(home, monkeypatch):
    sent = _pickled((0, [{"video": home / "cache/s3-1/a.mp4"}, Path("/data/b.mp4")]))
    monkeypatch.setenv("RAYTRAIN_HOME", str(other := Path("other").resolve()))
    assert pickle.loads(sent) == (0, [{"video": other / "cache/s3-1/a.mp4"}, Path("/data/b.mp4")])
