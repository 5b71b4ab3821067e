"""How often a classifier takes one class for another."""

import numpy as np
import pandas as pd


def as_text(confusion: pd.DataFrame) -> str:
    """With each class's completeness (recall) and purity (precision), and the accuracy."""
    right = pd.Series(np.diag(confusion), confusion.index)
    table = confusion.map("{:,.0f}".format)
    shares = "{:.3f}".format
    table.insert(len(table), "complete", (right / confusion.sum(axis=1)).map(shares), True)
    pure = [*(right / confusion.sum(axis=0)).map(shares, na_action="ignore").fillna("-"), ""]
    table = pd.concat([table, pd.DataFrame([pure], ["pure"], table.columns)])
    # A file's text must not steer the terminal.
    table = table.rename(index=_printable, columns=_printable)
    table = table.rename_axis(index=None, columns="true \\ predicted")
    return f"{table.to_string()}\nAccuracy {right.sum() / confusion.to_numpy().sum():.4f}"


def _printable(label: object) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in str(label))
