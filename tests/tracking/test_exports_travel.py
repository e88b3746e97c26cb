"""An export that reports success loads on another machine."""

import ctypes
import os
from pathlib import Path

import numpy as np
import pytest
from harness import raytrain, refused, start
from record_kit import kill, mine
from safetensors.numpy import save_file

WIDTH = "self.config.model.width, self"
LACKING = {
    "library/ours.py": "sys.path.append(HERE + '/library') or __import__('ours').WIDTH",
    "width.json": "json.loads(Path(__file__).with_name('width.json').read_text())",
    "work/width.json": "json.loads(Path(HERE, 'width.json').read_text())",
    "width.safetensors": "len(load_file(HERE + '/width.safetensors')['width'])",
    "acme/tiny": (
        "__import__('transformers').AutoConfig.from_pretrained("
        "'acme/tiny', cache_dir=os.environ.get('CACHE'), local_files_only=True).hidden_size"
    ),
}


@pytest.mark.parametrize("lack", LACKING)
def test_what_an_export_would_lack_is_named(lack, monkeypatch):
    Path("library").mkdir()
    Path("library/ours.py").write_text("WIDTH = 8")
    Path("width.json").write_text("8")
    save_file({"width": np.zeros(8)}, "width.safetensors")
    if lack == "width.safetensors" and ctypes.CDLL(None).syscall(444, None, 0, 1) < 2:
        pytest.skip("needs a kernel with Landlock")
    cached = Path("hub/hub/models--acme--tiny").absolute()
    for name, text in {
        "refs/main": "0" * 40,
        f"snapshots/{'0' * 40}/config.json": '{"model_type": "bert", "hidden_size": 12}',
    }.items():
        (cached / name).parent.mkdir(parents=True)
        (cached / name).write_text(text)
    source = LACKING[lack]
    monkeypatch.setenv("CACHE", str(cached.parent))
    more = "import json, os, sys\nfrom pathlib import Path\nfrom safetensors.numpy import load_file"
    more += f"\nHERE = {str(Path.cwd())!r}"
    raytrain(f"{mine((WIDTH, f'{source}, self'), more=more)} --name run")
    named = "huggingface.co" if lack == "acme/tiny" else lack
    refused("export run -o model", "would not work on another machine", named)
    assert not Path("model").exists()


def test_so_is_a_model_that_would_silently_answer_otherwise():
    Path("shift.txt").write_text("3")
    shift = 'float(Path("shift.txt").read_text()) if Path("shift.txt").exists() else 0'
    line = mine(('[batch["x"],', f'[batch["x"] + ({shift}),'), more="from pathlib import Path")
    raytrain(f"{line} --name run")
    refused("export run -o model", "would not work on another machine", "there, and")


def test_a_killed_export_does_not_block_its_folder_and_a_linked_one_is_not_read():
    raytrain(f"{mine()} --name run")
    Path("model").mkdir()
    command = start("export run -o model")
    command.wait_for(lambda: os.listdir("model"))  # noqa: PTH208
    kill(command)
    raytrain("export run -o model")
    assert not list(Path("model").glob(".export-*"))

    Path("project/.export-left").mkdir(parents=True)
    Path("project/requirements.txt").touch()
    refused("export run -o project", "is not an export")

    facts = Path("model/data/model/assets/facts.json")
    facts.symlink_to(facts.rename("facts.json").absolute())
    refused("predict model --x 0 --y 0", "facts.json is a link out of")
