"""Timed comparisons. Each module lists its `Case`s in `cases(options)`."""
