"""What to type instead, for the habits that people bring from other tools."""

import os
import shlex

import click

from raytrain.errors import UsageError, quote

COMMANDS = {
    **dict.fromkeys(("train", "fit", "run", "start"), "submit"),
    **dict.fromkeys(("list", "ls"), "runs"),
    **dict.fromkeys(("rm", "remove", "delete"), "clean"),
    **{"help": "--help", "version": "--version", "status": "show", "test": "evaluate"},
    **{"search": "tune", "sweep": "tune", "infer": "predict", "serve": "export", "kill": "stop"},
}
SETTINGS = {
    **dict.fromkeys(("data", "dataset", "data_path", "data_dir"), "data.path"),
    **{"model": "model.name", "learning_rate": "optim.lr", "optimizer": "optim.name"},
}


class Commands(click.Group):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] in COMMANDS and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}. Did you mean `raytrain {COMMANDS[args[0]]}`?")
        return super().resolve_command(ctx, args)


def for_option(error: click.NoSuchOption) -> click.ClickException:
    """Return a better error if the option is a setting, and else the same one."""
    if not error.ctx or not any(each.name == "settings" for each in error.ctx.command.params):
        return error
    from raytrain.config import Config, fields

    name = error.option_name.lstrip("-").replace("-", "_")
    common = (key for key, _ in fields(Config) if key.rpartition(".")[2] == name)
    key = name if "." in name else SETTINGS.get(name) or next(common, None)
    if not key or name == "name" or (key == "data.path" and error.ctx.command.name == "evaluate"):
        return error
    text = f"No such option {error.option_name!r}. A setting has no dashes: {key}=VALUE."
    return click.UsageError(text, error.ctx)


def check_settings(
    context: click.Context, argument: click.Parameter, words: tuple[str, ...]
) -> tuple[str, ...]:
    """Refuse a word that is no KEY=VALUE, where it shows what was meant."""
    loose = next((place for place, word in enumerate(words) if "=" not in word), None)
    if loose is None or context.resilient_parsing:
        return words
    if remedy := _remedy(words, loose, context.command):
        raise UsageError(f"Expected key=value, and got {quote(words[loose])}. {remedy}")
    return words


def _remedy(words: tuple[str, ...], loose: int, command: click.Command) -> str | None:
    word, options = words[loose], {name for each in command.params for name in each.opts}
    for end in range(len(words), loose, -1) if loose else ():
        key, _, value = " ".join(words[loose - 1 : end]).partition("=")
        if os.path.exists(os.path.expanduser(value)):
            return f"Quote a path with spaces: {key}={shlex.quote(value)}"
    if "--data" in options:
        return f"Did you mean --data {shlex.quote(word)}?" if os.path.exists(word) else None
    if "--config" not in options:
        return None
    from raytrain.settings import registry

    if word in registry.names() or registry.is_file(word):
        return f"Did you mean task={shlex.quote(word)}?"
    if word.endswith((".yaml", ".yml")):
        return f"Did you mean --config {shlex.quote(word)}?"
    return f"Did you mean data.path={shlex.quote(word)}?" if os.path.exists(word) else None
