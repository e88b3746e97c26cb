"""Settings: from text to a checked config."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain.config import fields, in_steps
from raytrain.errors import UsageError
from raytrain.settings import registry
from raytrain.settings.resolve import dump, parse_overrides, parse_yaml


def configure(*arguments, yaml=None):
    given = parse_yaml(yaml, "c.yaml") if yaml else {}
    return registry.configure({"task": "toy"} | given | parse_overrides(arguments)).config


def test_defaults_then_the_file_then_arguments():
    config = configure("seed=3", yaml="seed: 2\ntrain:\n  epochs: 4\noptim.lr: 1e-3\ndata:\n")
    assert (config.seed, config.train.epochs, config.optim.lr) == (3, 4, 0.001)
    assert (config.train.batch_size, config.train.patience) == (8, 0)


@pytest.mark.parametrize(
    "text", ["no", "1e-3", "007", "1.10", "true", "none", "2024-01-01", "1:30"]
)
def test_text_stays_text(text):
    assert configure(f"model.name={text}").model.name == text
    assert configure(yaml=f"model: {{name: {text}}}").model.name == text


def test_values_take_the_type_of_their_setting():
    train = configure("train.steps=1e3", "train.deterministic=yes", "train.eval_every=0.50EP").train
    assert (train.steps, train.deterministic, train.eval_every) == (1000, True, "0.5ep")
    assert configure("train.steps=none", yaml="train: {steps: 4}").train.steps is None
    assert configure("optim.betas=[0.8, 0.9]").optim.betas == (0.8, 0.9)
    assert configure(yaml="optim: {group_lr: {a.b: 1e-5}}").optim.group_lr == {"a.b": 1e-5}
    assert [in_steps(each, 7) for each in (3, "0.5ep", "0.001ep", "0ep")] == [3, 4, 1, 0]


def test_a_relative_path_means_the_current_folder():
    assert configure(yaml="data: {path: a/b.csv}").data.path == Path.cwd() / "a/b.csv"


@given(st.text(st.characters(exclude_categories=["Cs"])), st.floats(1e-30, 1e30))
def test_a_dumped_config_reads_back(name, rate):
    config = registry.configure({"task": "toy", "model.name": name, "optim.lr": rate}).config
    assert configure(yaml=dump(config)) == config


@pytest.mark.parametrize("task", ["toy", "vqa"])
def test_every_setting_has_help_and_survives_a_dump(task):
    config = configure(f"task={task}")
    assert all(field.description for _, field in fields(type(config)))
    assert configure(yaml=dump(config)) == config


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("train.epoch=3", "Did you mean train.epochs?"),
        ("lr=1", "Did you mean optim.lr?"),
        ("workers=2", "--workers N"),
        ("train=3", "train is a section"),
        ("train.epochs.x=3", "Unknown setting"),
        ("optim.group_lr=3", "optim.group_lr.NAME=VALUE"),
        ("epochs", "Expected key=value"),
        ("train.batch_size=big", "train.batch_size='big': expected a valid integer"),
        ("train.batch_size=0", "greater than or equal to 1"),
        ("train.batch_size=2.5", "train.batch_size='2.5'"),
        ("train.steps=-1", "train.steps='-1'"),
        ("train.steps=1e99", "train.steps="),
        ("optim.lr=nan", "optim.lr='nan'"),
        ("optim.lr=", "optim.lr=None"),
        ("optim.name=lion", "'sgd', 'muon' or 'adafactor'"),
        ("train.eval_every=often", "like 0.5ep"),
        ("train.eval_every=0", "more than 0"),
        ("data.val=1.5", "between 0 and 1"),
        ("task=vqq", "Did you mean vqa?"),
        ("task=", "Name a task"),
    ],
)
def test_a_mistake_is_named(argument, message):
    with pytest.raises(UsageError) as error:
        configure(argument)
    assert message in str(error.value)


BOMB = "a0: &a0 [1]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 15))


@pytest.mark.parametrize(
    ("yaml", "message"),
    [
        ("seed: 1\nseed: 2", "line 2: seed is set twice"),
        ("train: {steps: 1}\ntrain.steps: 2", "train.steps is set twice"),
        ("train:\n\tsteps: 1", "line 2: not valid YAML"),
        ("- 1", "expected settings"),
        ("# nothing", "holds no settings"),
        ("[a]: 1", "plain text"),
        ("a: " + "[" * 100_000, "nests deeper than the limit"),
        ("a: &a [*a]", "nests deeper than the limit"),
        (BOMB, "limit of 20,000 values"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_named(yaml, message):
    with pytest.raises(UsageError, match=message):
        configure(yaml=yaml)


@pytest.mark.parametrize("name", [each for t in registry.names() for each in registry.configs(t)])
def test_every_shipped_config_is_valid_for_its_task(name):
    given = parse_yaml(registry.config_file(name).read_text(), name)
    assert registry.configure(given).config.task == name.partition("/")[0]


def test_a_slip_in_a_shipped_config_s_name_lists_them():
    with pytest.raises(UsageError, match="Did you mean translation/multi30k"):
        registry.config_file("translation/multi30")
