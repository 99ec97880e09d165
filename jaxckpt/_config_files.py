"""Reading settings from a TOML, YAML or JSON file."""

import dataclasses
import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml

from jaxckpt._errors import ConfigError, did_you_mean

_LIMIT = 10**6


@dataclasses.dataclass
class Schema:
    """A dataclass of settings, and the dataclasses of those of its fields that are tables."""

    kind: Any
    tables: dict[str, Any]

    @property
    def keys(self) -> list[str]:
        kinds = {"": self.kind} | {f"{name}.": kind for name, kind in self.tables.items()}
        return [at + field.name for at, kind in kinds.items() for field in dataclasses.fields(kind)]


def load(path: str | os.PathLike[str], schema: Schema) -> Any:
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"Config.load: {path!r} is not a path.")
    try:
        table = _parse(Path(os.path.expanduser(path)))
        return _settings(schema, schema.kind, {} if table is None else table, "")
    except ConfigError as error:
        raise ConfigError(f"{os.fspath(path)!r}: {error}") from error.__cause__
    except RecursionError:
        raise ConfigError(
            f"{os.fspath(path)!r}: it nests without end, or too deeply. Settings need two levels."
        ) from None


def _parse(path: Path) -> Any:
    if (parser := _PARSERS.get(path.suffix.lower())) is None:
        raise ConfigError(f"the name does not tell the format. End it in {', '.join(_PARSERS)}.")
    try:
        with path.open("rb") as stream:
            data = stream.read(_LIMIT + 1)
    except OSError as error:
        raise ConfigError(f"cannot read it: {error.strerror}.") from error
    if len(data) > _LIMIT:
        raise ConfigError("it is over 1 MB, which no settings need. Is it the right file?")
    try:
        return parser(re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data))))
    except ConfigError:
        raise
    except UnicodeError as error:
        raise ConfigError(f"it is not Unicode text: {error}. Save it as UTF-8.") from error
    except (ValueError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())
        if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
            cause = f"{error.problem} (at line {mark.line + 1}, column {mark.column + 1})"
        raise ConfigError(f"it is not valid {path.suffix[1:].upper()}: {cause}.") from error


def _settings(schema: Schema, kind: Any, table: object, prefix: str) -> Any:
    if not isinstance(table, dict):
        where = f"{prefix[:-1]}: the value" if prefix else "the file"
        raise ConfigError(f"{where} is a {type(table).__name__}. Give a table of keys and values.")
    fields = {}
    for key, value in table.items():
        if (name := f"{prefix}{key}") not in schema.keys or "." in str(key):
            raise ConfigError(
                f"there is no setting {name!r}.{_hint(schema.keys, str(key), prefix)}"
            )
        if name in schema.tables and value is not None:
            value = _settings(schema, schema.tables[name], value, f"{name}.")
        elif name != "snapshot_directory":
            value = _unquoted(value)
        fields[key] = value
    try:
        return kind(**fields)
    except ConfigError as error:
        raise ConfigError(f"{prefix}{error}") from None
    except OverflowError:
        raise ConfigError("a number has too many digits. Write inf for no limit.") from None


def _unquoted(value: object) -> object:
    """Read `1e3` and `"5"` as integers and `"true"` as a bool, since templates quote everything."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"[0-9]{1,20}", text := value.strip().lower()):
        return int(text)
    return {"true": True, "false": False}.get(text, value)


def _hint(keys: list[str], key: str, prefix: str) -> str:
    homes = {"budget": "memory.max_memory_usage"} | {name.split(".")[-1]: name for name in keys}
    if home := homes.get(last := key.split(".")[-1]):
        table, _, name = home.rpartition(".")
        return f" Put {name!r} " + (f"in the table {table!r}." if table else "above every table.")
    here = [name.removeprefix(prefix) for name in keys if name.startswith(prefix)]
    here = [name for name in here if "." not in name]
    hint = did_you_mean(last, here) or did_you_mean(last, keys)
    return hint or f" The settings here are {', '.join(here)}."


def _once_each(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    table = {}
    for key, value in pairs:
        if key in table:
            raise ConfigError(f"{key!r} is set twice. Remove one.")
        table[key] = value
    return table


class _Loader(yaml.SafeLoader):
    """Reads numbers as YAML 1.2 does: `1e-3` is one, `010` is ten, and `1:30` is text."""

    def construct_integer(self, node: Any) -> int | str:
        if re.fullmatch(r"[-+]?[0-9][0-9_]*", node.value):
            return int(node.value.replace("_", ""))
        return node.value if ":" in node.value else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)
for _tag, _pattern in ("int", r"[0-9]+$"), ("float", r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"):
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(_pattern), None)


def _expanded_size(node: yaml.Node, sizes: dict[int, int]) -> int:
    """The length of `node` with its aliases expanded, found without expanding them."""
    if isinstance(node, yaml.ScalarNode):
        return len(node.value) + 1
    if id(node) not in sizes:
        children = node.value
        if isinstance(node, yaml.MappingNode):
            _once_each((k.value, v) for k, v in children if isinstance(k, yaml.ScalarNode))
            children = [child for pair in children for child in pair]
        sizes[id(node)] = 1 + sum(_expanded_size(child, sizes) for child in children)
    return sizes[id(node)]


def _yaml(text: str) -> Any:
    loader = _Loader(text)
    if (node := loader.get_single_node()) is None:
        return None
    if _expanded_size(node, {}) > _LIMIT:
        raise ConfigError("its aliases expand to over 1 MB. Write the settings out.")
    return loader.construct_document(node)


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".toml": tomllib.loads,
    ".yaml": _yaml,
    ".yml": _yaml,
    ".json": lambda text: json.loads(text, object_pairs_hook=_once_each),
}
