"""The TOML file of a training run."""

import math
import tomllib
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, get_args, get_origin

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
        if min(self.hidden, default=1) < 1:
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
    types = {entry.name: entry.type for entry in fields(kind)}
    for key, value in table.items():
        if key not in types:
            raise InputError(f"Unknown key {key!r} in [{name}]. {suggestion(key, types)}")
        if not _is_a(value, types[key]):
            wanted = types[key] if get_origin(types[key]) is list else getattr(types[key], "__name__", "float")
            raise InputError(f"{key} in [{name}] must be of type {wanted}, not {value!r}.")
    return kind(**table)


def _is_a(value: Any, kind: Any) -> bool:
    if get_origin(kind) is list:
        return isinstance(value, list) and all(_is_a(item, *get_args(kind)) for item in value)
    if isinstance(0.5, kind):
        return type(value) in (int, float) and math.isfinite(value)
    return type(value) is kind
