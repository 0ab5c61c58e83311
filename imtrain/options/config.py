"""Config files. A run's options.yaml is one."""

from collections.abc import Collection, Mapping
from typing import Any

import yaml

from imtrain.options.values import literal
from imtrain.system.errors import FlagError
from imtrain.system.files import with_lists

DERIVED = "derived"
DERIVED_NOTE = (
    "# Defaults and worked-out values. --config passes over an option above while it has the value given here."
)
NOT_TAKEN_BACK = ("save_dir", "resume", "auto_resume")
KEYWORD_OPTIONS = ("model_kwargs", "opt_kwargs")
STRING = "tag:yaml.org,2002:str"


class _Unquoted(str):
    """Text without quotes. YAML 1.1 takes `1e-6` and `2,2,6,2` for such text, and has no tuples."""


class _Loader(yaml.SafeLoader):
    def construct_text(self, node: yaml.ScalarNode) -> str:
        return node.value if node.style else _Unquoted(node.value)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


class _RoundTripDumper(_Dumper):
    """What it writes, `_as_on_command_line` reads back as the same values."""

    def represent_text(self, text: str) -> yaml.Node:
        return self.represent_scalar(STRING, text, "'" if _is_number_or_tuple(text) else None)

    def represent_tuple(self, items: tuple[Any, ...]) -> yaml.Node:
        needs_quotes = not self.analyze_scalar(repr(items)).allow_block_plain
        return self.represent_list(items) if needs_quotes else self.represent_scalar(STRING, repr(items))


_Loader.add_constructor(STRING, _Loader.construct_text)
_RoundTripDumper.add_representer(str, _RoundTripDumper.represent_text)
_RoundTripDumper.add_representer(tuple, _RoundTripDumper.represent_tuple)


def _is_number_or_tuple(text: str) -> bool:
    return isinstance(literal(text), float | tuple)


def _as_on_command_line(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_on_command_line(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_as_on_command_line, value))
    return literal(value) if isinstance(value, _Unquoted) and _is_number_or_tuple(value) else value


def read_config(file: str) -> dict[str, Any]:
    """Of an options.yaml, only what the user chose for that run or has edited since."""
    try:
        with open(file, "rb") as stream:
            config = yaml.load(stream, _Loader) or {}
    except (OSError, yaml.YAMLError) as error:
        raise FlagError(f"cannot read --config {file}: {' '.join(str(error).split())}") from error
    if not isinstance(config, dict):
        raise FlagError(f"{file} does not hold lines of `option: value`.")
    if "config" in config:
        raise FlagError(f"{file} names another config file. Put all the options into one.")
    config |= {name: _as_on_command_line(config[name]) for name in KEYWORD_OPTIONS if name in config}
    derived = config.pop(DERIVED, None)
    if not isinstance(derived, dict):
        return config
    unchanged = [name for name, value in derived.items() if with_lists(config.get(name)) == value]
    return {name: value for name, value in config.items() if name not in (*NOT_TAKEN_BACK, *unchanged)}


def options_yaml(options: Mapping[str, Any], given: Collection[str]) -> str:
    derived = {name: value for name, value in options.items() if name not in given}
    values = yaml.dump(dict(options), Dumper=_RoundTripDumper, sort_keys=False, allow_unicode=True)
    in_braces = yaml.dump(derived, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=True)
    return f"{values}\n{DERIVED_NOTE}\n{DERIVED}: {in_braces}"
