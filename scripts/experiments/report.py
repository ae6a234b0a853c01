"""An experiment's tables and plot."""

from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchreg.theory import Analysis


class Report:
    def __init__(self, panels: int = 1) -> None:
        self.figure = Figure(figsize=(6 * panels, 4.2), layout="constrained")
        self.axes: list[Axes] = list(self.figure.subplots(1, panels, squeeze=False)[0])
        self.tables: dict[str, pd.DataFrame] = {}

    def table(self, title: str, index: str, rows: dict[Any, dict[Any, float]]) -> pd.DataFrame:
        self.tables[title] = pd.DataFrame.from_dict(rows, orient="index").rename_axis(index)
        return self.tables[title]

    def save(self, folder: Path, name: str) -> str:
        """Write name.txt and name.png, and return the text."""
        parts = (f"{title}\n{table.to_string(float_format='{:.5g}'.format)}" for title, table in self.tables.items())
        text = f"# {name}\n\n" + "\n\n".join(parts) + "\n"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.txt").write_text(text)
        self.figure.savefig(folder / f"{name}.png", dpi=110)
        return text


def lines(axes: Axes, table: pd.DataFrame, errors: pd.DataFrame | None = None, log: bool = True, **labels: Any) -> None:
    """One line for each column."""
    table.plot(ax=axes, yerr=errors, marker="o", markersize=3, logx=log)
    axes.set(**labels)
    if log and len(table) <= 8:
        axes.set_xticks(table.index, [f"{value:g}" for value in table.index])
        axes.minorticks_off()
    axes.grid(alpha=0.3)


def limits(analysis: Analysis, unit: float = 1) -> dict[str, float]:
    """L of the three estimators, under the names that `theory.simulate` knows."""
    risks = analysis.oracle_risk, analysis.plugin_risk, analysis.oracle_plugin_risk
    return {name: risk / unit for name, risk in zip(("oracle", "plugin", "oracle_plugin"), risks, strict=True)}
