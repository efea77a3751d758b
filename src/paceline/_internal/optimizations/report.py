"""What `optimization_report` returns."""

from __future__ import annotations

from typing import Any


class OptimizationReport(list[dict[str, Any]]):
    """A dict for each optimisation of each model. Printed, it is a table."""

    def __str__(self) -> str:
        if not self:
            return "No optimisation has been tried yet."
        has_several = len({row["model"] for row in self}) > 1
        rows = [
            (row["model"] if has_several else "", row["name"], "kept" if row["kept"] else "dropped", row["reason"])
            for row in self
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)
        return "\n".join(line.strip() for line in lines)
