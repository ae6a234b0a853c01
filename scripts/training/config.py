"""The TOML file of a training run."""

import tomllib
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, get_origin

from torchreg import InputError
from torchreg.regularizers.patterns import suggestion


@dataclass(frozen=True)
class DataConfig:
    name: str = ""  # a data set bundled with scikit-learn, or
    path: str = ""  # a CSV file, relative to the working directory
    target: str = ""
    drop: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)  # besides the text columns
    separator: str = ""  # detected by default
    decimal: str = "."
    encoding: str = "utf-8-sig"
    skip_rows: int = 0
    test_share: float = 0.25
    seed: int = 0


@dataclass(frozen=True)
class ModelConfig:
    loss: str = "cross_entropy"
    hidden: list[int] = field(default_factory=list)  # widths of tanh layers; none gives a linear model

    def __post_init__(self) -> None:
        if not all(type(width) is int and width > 0 for width in self.hidden):
            raise InputError(f"hidden in [model] must list whole numbers of 1 or more, not {self.hidden}.")


@dataclass(frozen=True)
class FitConfig:
    method: str = "auto"
    per: str = "model"
    strength: float | None = None  # for method = "fixed"
    device: str = "cpu"


@dataclass(frozen=True)
class Config:
    data: DataConfig
    model: ModelConfig
    fit: FitConfig


def read_config(path: Path, data_overrides: dict[str, str]) -> Config:
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the configuration {path}: {error}") from error
    kinds: dict[str, Any] = {section.name: section.type for section in fields(Config)}
    for name in tables.keys() - kinds.keys():
        raise InputError(f"Unknown table [{name}] in {path}. {suggestion(name, kinds)}")
    for name in (name for name, table in tables.items() if not isinstance(table, dict)):
        raise InputError(f"{name} in {path} must be a table. Write [{name}], with its keys on the lines below.")
    tables["data"] = tables.get("data", {}) | data_overrides
    return Config(**{name: _section(name, kind, tables.get(name, {})) for name, kind in kinds.items()})


def _section(name: str, kind: Any, table: dict[str, Any]) -> Any:
    types = {entry.name: list if get_origin(entry.type) is list else entry.type for entry in fields(kind)}
    for key, value in table.items():
        if key not in types:
            raise InputError(f"Unknown key {key!r} in [{name}]. {suggestion(key, types)}")
        if not isinstance(value, types[key]) and not (type(value) is int and isinstance(0.5, types[key])):
            raise InputError(
                f"{key} in [{name}] must be of type {getattr(types[key], '__name__', 'float')}, not {value!r}."
            )
    return kind(**table)
