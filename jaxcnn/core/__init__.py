"""The layer record, modes, paths and combinators."""
