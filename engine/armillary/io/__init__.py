"""Reading and writing tables.

A table takes this path into a catalogue:

1. `sources` expands paths, globs and folders into files.
2. `readers` recognises each file's format and describes it as a `table.SourceTable`.
3. `concat` puts the tables of several files one below the other.
4. `scan` parses text and applies `join`, `filter` and sampling, to learn the length and types.
5. `materialize` writes the rows into a store, or makes a lazy Dataset of them.

`opener.open` and `ingest.ingest` run these steps. `export.export` goes the other way, through
`writers`.
"""
