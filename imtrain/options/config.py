"""Config files. A run's options.yaml is one."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import yaml

from imtrain.system.errors import FlagError

DERIVED = "derived"
DERIVED_NOTE = (
    "# Defaults and worked-out values. --config passes over an option above while it has the value given here."
)
NOT_TAKEN_BACK = ("save_dir", "resume", "auto_resume")


def read_config(file: str) -> dict[str, Any]:
    """Of an options.yaml, only what the user chose for that run or has edited since."""
    try:
        with open(file, "rb") as stream:
            config = yaml.safe_load(stream) or {}
    except (OSError, yaml.YAMLError) as error:
        raise FlagError(f"cannot read --config {file}: {' '.join(str(error).split())}") from error
    if not isinstance(config, dict):
        raise FlagError(f"{file} does not hold lines of `option: value`.")
    if "config" in config:
        raise FlagError(f"{file} names another config file. Put all the options into one.")
    derived = config.pop(DERIVED, None)
    if not isinstance(derived, dict):
        return config
    unchanged = [name for name, value in derived.items() if config.get(name) == value]
    return {name: value for name, value in config.items() if name not in (*NOT_TAKEN_BACK, *unchanged)}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def options_yaml(options: Mapping[str, Any], given: Collection[str]) -> str:
    derived = {name: value for name, value in options.items() if name not in given}
    dump = partial(yaml.dump, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    return f"{dump(dict(options))}\n{DERIVED_NOTE}\n{DERIVED}: {dump(derived, default_flow_style=True)}"
