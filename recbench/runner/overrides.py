"""Lays overrides, nested or dotted, over a config.

`init_args` may be left out of any key: `model.pipeline` is `model.init_args.pipeline`.
"""

from typing import Any

Config = dict[str, Any]

_BESIDE_CLASS_PATH = ("class_path", "dict_kwargs")
_FREE_FORM = ("tags", "dict_kwargs")  # A dot in their keys is just a dot.


def merge(*layers: Config) -> Config:
    """Later layers win. Mappings merge, all else is replaced, and another `class_path` starts afresh."""
    merged: Config = {}
    for layer in layers:
        for key, value in layer.items():
            _assign(merged, str(key).split("."), value)
    return _with_init_args(merged)


def _assign(config: Config, path: list[str], value: Any) -> None:
    key, *rest = path
    if key == "init_args" and (rest or isinstance(value, dict)):
        for inner_path, inner in [(rest, value)] if rest else _entries(value):
            _assign(config, inner_path, inner)
    elif rest or isinstance(value, dict):
        if isinstance(config.get(key), str):  # Short for {class_path: ...}.
            config[key] = {"class_path": config[key]}
        elif not isinstance(config.get(key), dict):
            config[key] = {}
        if key in _FREE_FORM:
            config[key].update({".".join(rest): value} if rest else value)
            return
        for inner_path, inner in [(rest, value)] if rest else _entries(value):
            _assign(config[key], inner_path, inner)
    else:
        if key == "class_path" and _class_name(config.get(key, value)) != _class_name(value):
            config.clear()
        config[key] = value


def _entries(mapping: Config) -> list[tuple[list[str], Any]]:
    """With `class_path` first, as it may clear what is there."""
    return [(str(key).split("."), mapping[key]) for key in sorted(mapping, key=lambda key: key != "class_path")]


def _class_name(class_path: Any) -> str:
    return str(class_path).rpartition(".")[2]


def _with_init_args(config: Config) -> Config:
    nested = {key: _with_init_args(value) if isinstance(value, dict) else value for key, value in config.items()}
    if "class_path" not in nested:
        return nested
    outer = {key: nested.pop(key) for key in _BESIDE_CLASS_PATH if key in nested}
    return outer | {"init_args": nested}
