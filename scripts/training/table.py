"""A bundled data set or a CSV file, as numeric features and a target."""

import csv
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from torchreg import InputError
from torchreg.regularizers.patterns import suggestion

from .config import DataConfig

BUNDLED = ("breast_cancer", "diabetes", "digits", "iris", "wine")
SEPARATORS, SNIFFED_LINES = ",;\t| ", 100
MISSING_LIKE = r"#?n/?a|<na>|-?nan|none|null"
NUMBER_LIKE = r"[-+(\u2212$\u20ac\u00a3' ]*[\d.,][\d.,' \u00a0\u202f]*(?:[eE][-+]?\d+)?[-)%$\u20ac\u00a3 ]*"


def read_table(config: DataConfig) -> tuple[pd.DataFrame, pd.Series]:
    """Text columns become one indicator for each value."""
    if config.path and not config.target:
        raise InputError("Name the column to predict, with --target or as target in [data].")
    table, header = _read_csv(config) if config.path else (_bundled(config.name), [])
    source = config.path or config.name
    predicted = _column(table, config.target or "target", source)
    config = replace(config, categorical=[_column(table, name, source) for name in config.categorical])
    table = table.drop(columns=list({_column(table, name, source) for name in config.drop} - {predicted}))
    text = [name for name in table if not pd.api.types.is_numeric_dtype(table[name])]
    for name in table:
        if (missing := table[name].isna() | table[name].isin([np.inf, -np.inf])).any():
            row = missing.idxmax()
            raise InputError(
                f"Column {name!r} has no finite value in data row {row + 1}. Fill it, remove the row, or list the "
                "column under drop in [data]."
            )
        if name in text:
            table[name] = table[name].astype(str).str.normalize("NFKC").str.strip()
            if name not in config.categorical:
                _check_text(table[name], config)
    target = table.pop(predicted)
    for name in table:
        # pandas adds a number to a name that the header repeats.
        renamed = name if name in header else re.sub(r"\.\d+$", "", name)
        if renamed.casefold() == predicted.casefold() or (
            len(table) and (table[name].to_numpy(object) == target.to_numpy(object)).all()
        ):
            raise InputError(
                f"Column {name!r} repeats the target {predicted!r}, which would be predicted from itself. Remove it "
                "from the file, or list it under drop in [data]."
            )
    if table.empty:
        raise InputError(f"{source} has no rows, or no columns besides the target.")
    return pd.get_dummies(table, columns=[name for name in table if name in (*text, *config.categorical)]), target


def _column(table: pd.DataFrame, name: str, source: str) -> str:
    """The column of that name, in whatever letter case the header has it."""
    found = [name] if name in table else [column for column in table if column.casefold() == name.casefold()]
    if len(found) != 1:
        raise InputError(
            f"{source} has no column {name!r}. {suggestion(name, table.columns)} If the header is not the "
            "first line, set skip_rows in [data]; if the columns were split wrongly, set separator."
        )
    return found[0]


def _bundled(name: str) -> pd.DataFrame:
    if name not in BUNDLED:
        raise InputError(f"[data] needs a path, or the name of a bundled set. {suggestion(name, BUNDLED)}")
    from sklearn import datasets

    return getattr(datasets, f"load_{name}")(as_frame=True).frame


def _read_csv(config: DataConfig) -> tuple[pd.DataFrame, list[str]]:
    """The table, and its header as written."""
    read = partial(pd.read_csv, config.path, encoding=config.encoding, skiprows=config.skip_rows)
    try:
        # A header alone cannot show the separator: its names may hold commas.
        lines = read(sep="\x1f", header=None, nrows=SNIFFED_LINES, quoting=csv.QUOTE_NONE, dtype=str, na_filter=False)[
            0
        ]
        separator = config.separator or csv.Sniffer().sniff("\n".join(lines), SEPARATORS).delimiter
        table = read(
            sep=separator,
            decimal=config.decimal,
            dtype_backend="numpy_nullable",  # so that an empty row turns no whole number into a float
            low_memory=False,
            skipinitialspace=True,
            keep_default_na=False,  # "None" and "NA" may be categories
            na_values=[""],
        )
    except (OSError, ValueError, LookupError, csv.Error) as error:
        raise InputError(
            f"Cannot read {config.path}: {error}. In [data], check encoding, separator and skip_rows (for a title)."
        ) from error
    if not table.index.equals(pd.RangeIndex(len(table))):  # pandas makes an index of a row's surplus first fields
        if table.iloc[:, -table.index.nlevels :].isna().all(axis=None):  # each row ends in a separator
            table = table.reset_index(allow_duplicates=True).iloc[:, : table.shape[1]].set_axis(table.columns, axis=1)
        elif table.index.nlevels > 1 or not table.index.is_unique:  # else they are row names, as R writes them
            raise InputError(
                f"The rows of {config.path} have more fields than its header. Quote values that hold the separator, "
                "or in [data] check separator and skip_rows (for a title)."
            )
        table = table.reset_index(drop=True)
    # Spreadsheets leave empty rows and columns, and pandas a nameless column of row numbers.
    table = table.dropna(how="all").rename(columns=str.strip)
    table = table.loc[:, ~table.columns.str.fullmatch(r"Unnamed: \d+|")]
    for name in table.columns[table.columns.duplicated()]:
        raise InputError(f"{config.path} has two columns named {name!r}. Rename or remove one.")
    return table, [name.strip(' "') for name in lines[0].split(separator)]


def _check_text(column: pd.Series, config: DataConfig) -> None:
    """Numbers that failed to parse, names or ids, and second spellings must not silently become categories."""
    if column.str.fullmatch(NUMBER_LIKE).mean() > 0.5:
        unparsed = pd.to_numeric(column.str.replace(config.decimal, "."), errors="coerce").isna()
        row = unparsed.idxmax()
        raise InputError(
            f"Column {column.name!r} looks numeric, but data row {row + 1} holds {column[row]!r}. Correct it, "
            "set decimal in [data], or list the column under categorical."
        )
    if (missing := column.str.fullmatch(MISSING_LIKE, case=False)).any():
        row = missing.idxmax()
        raise InputError(
            f"Column {column.name!r} holds {column[row]!r} in data row {row + 1}. If the value is missing, fill it or "
            "remove the row; if it is a category, list the column under categorical."
        )
    if column.nunique() > max(len(column) / 2, 10):
        raise InputError(f"Column {column.name!r} is text that differs in most rows. List it under drop in [data].")
    values = column.drop_duplicates()
    for _, spellings in values.groupby(values.str.casefold().str.rstrip(".")):
        if len(spellings) > 1:
            raise InputError(
                f"Column {column.name!r} holds both {spellings.iloc[0]!r} and {spellings.iloc[1]!r} (data row "
                f"{spellings.index[1] + 1}). Spell them alike, or list the column under categorical if they differ."
            )
