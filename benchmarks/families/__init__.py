"""A file per family, each with a function `cases(settings)` that yields its `Case`s."""
