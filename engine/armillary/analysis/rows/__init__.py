"""A catalogue's rows, ready for quick passes: held columns, selections, and single rows."""
