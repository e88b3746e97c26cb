"""Hugging Face tasks, trained in this process, since each command would import transformers."""

import shutil
import time
from pathlib import Path

import pytest
from forked import NoWriter
from harness import folder, raytrain

import raytrain as api
from raytrain.driver import resume, supervisor
from raytrain.driver.reporter import Printer
from raytrain.runs.run import RunDir

SHORT = {"train.steps": 4, "train.log_every": 1, "train.threads": 1, "train.loaders": 0}


@pytest.fixture
def models(tiny_hub, monkeypatch):
    """Copies of the tiny models, as hub/NAME."""
    monkeypatch.setattr(supervisor, "Writer", NoWriter)
    return shutil.copytree(tiny_hub, Path("hub").absolute())


def settings_of(line):
    return dict(each.split("=", 1) for each in line.split())


def train(task, name, line=""):
    return api.submit(task, SHORT | settings_of(line), name=name)


def resumed(name, line):
    found = resume.resume(RunDir(folder(name)), settings_of(line), None, Printer(True), time.time())
    assert found.status == "finished", found.reason


def template():
    raytrain("new lm --kind huggingface")
    return "lm.py"
