"""The compiled loops of bars. `aggregations.compiled` says why each file is a whole call graph."""
