"""From YAML and `key=value` text to a checked config.

Every scalar stays text until the type of its setting is known. YAML's own guesses would read `no`
as false and `1e-3` as text.
"""

import shlex
from collections.abc import Iterable, Mapping
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from raytrain.config import Config, fields
from raytrain.errors import UsageError, quote, suggest
from raytrain.task import AnyTask

MAX_BYTES = 1 << 20
MAX_DEPTH = 20
MAX_VALUES = 20_000
NULLS = ("", "~", "null", "Null", "NULL")


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """Read `key=value` arguments. A later one wins."""
    given: dict[str, Any] = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not equals or not key.strip():
            raise UsageError(f"Expected key=value, like train.epochs=3, and got {quote(argument)}.")
        given[key.strip()] = None if value in NULLS else value
    return given


def parse_yaml(text: str, source: str, *, quick: bool = False) -> dict[str, Any]:
    """Read a config file as dotted keys. Sections may be nested or dotted.

    The `quick` parser says less about a mistake, so it is for files that raytrain wrote.
    """
    loader = yaml.CSafeLoader if quick and yaml.__with_libyaml__ else yaml.SafeLoader
    try:
        _check_size(text, source, loader)
        root = yaml.compose(text, loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " Indent with spaces." if "\\t" in str(error.problem) else ""
        raise UsageError(f"{source}, line {line}: not valid YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError as error:
        raise UsageError(f"{source}: not valid YAML: {str(error).splitlines()[0]}.") from None
    if root is None:
        raise UsageError(f"{source} holds no settings.")
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{source}: expected settings, like `train: {{epochs: 3}}`.")
    return _Reader(source).mapping(root, 0)


def _check_size(text: str, source: str, loader: Any) -> None:
    # Events stream, so this ends before a deep or huge document is built.
    depth = 0
    for count, event in enumerate(yaml.parse(text, loader)):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        _check_limits(source, depth, count)


def _check_limits(source: str, depth: int, count: int) -> None:
    if depth > MAX_DEPTH:
        raise UsageError(f"{source} nests deeper than the limit of {MAX_DEPTH} levels.")
    if count > MAX_VALUES:
        raise UsageError(f"{source} has more than the limit of {MAX_VALUES:,} values.")


class _Reader:
    """Walks YAML nodes, counting them, because aliases can multiply a small file."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.count = 0

    def mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, child in node.value:
            where = f"{self.source}, line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise UsageError(f"{where}: a key must be plain text.")
            value = self.value(child, depth + 1)
            if key.value == "<<" and isinstance(value, dict):
                merged |= value
                continue
            inner = value if isinstance(value, dict) else {"": value}
            for suffix, item in inner.items():
                name = f"{key.value}.{suffix}" if suffix else key.value
                if name in own:
                    raise UsageError(f"{where}: {name} is set twice.")
                own[name] = item
        return merged | own

    def value(self, node: yaml.Node, depth: int) -> Any:
        self.count += 1
        _check_limits(self.source, depth, self.count)
        if isinstance(node, yaml.MappingNode):
            return self.mapping(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, depth + 1) for item in node.value]
        return None if node.tag == "tag:yaml.org,2002:null" else node.value


def resolve(task: type[AnyTask], given: Mapping[str, Any]) -> Config:
    """Lay `given` over the task's defaults, and check every key and value."""
    known = dict(fields(task.settings))
    sections = {key.rpartition(".")[0] for key in known}
    tree: dict[str, Any] = {}
    for key, value in {**task.defaults_for(given), **given}.items():
        if key in sections and value is None:  # a heading with all its lines commented out
            continue
        *parents, name = _path(key, known, sections, given.get("task") or "TASK")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[name] = value
    try:
        return task.settings.model_validate(tree)
    except ValidationError as error:
        raise UsageError("\n".join(map(_explain, error.errors()))) from None


def _path(key: str, known: Mapping[str, Any], sections: set[str], task: str) -> list[str]:
    for name, field in known.items():
        if not isinstance(field.default, dict):
            if key == name:
                return key.split(".")
        elif key.startswith(name + "."):
            return [*name.split("."), key.removeprefix(name + ".")]
        elif key == name:
            raise UsageError(f"{key} takes a name after it: {key}.NAME=VALUE.")
    if key in sections:
        example = next(name for name in known if name.startswith(key))
        raise UsageError(f"{key} is a section. Set a key in it, like {example}.")
    leaf = key.rpartition(".")[2].lower().replace("-", "_")
    moved = [name for name in known if name.rpartition(".")[2] == leaf]
    hint = f" Did you mean {' or '.join(moved)}?" if moved else suggest(key, known)
    if leaf == "workers":
        hint = " The number of workers is an option: --workers N."
    lister = shlex.join(["raytrain", "tasks", str(task)])
    raise UsageError(f"Unknown setting {quote(key)}.{hint} `{lister}` lists them all.")


def _explain(error: ErrorDetails) -> str:
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    reason = error["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    reason = reason.partition(", unable to")[0]
    if isinstance(error["input"], dict):  # a rule over several settings names them itself
        return f"{reason}."
    shown = "a URL" if "cannot hold keys" in reason else quote(error["input"])
    return f"{key}={shown}: {reason[0].lower()}{reason[1:]}."


def dump(config: Config) -> str:
    """Return YAML that `parse_yaml` and `resolve` read back to the same config."""
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
