"""File formats and in-memory tables to a `RawTable`, and its cells to typed columns."""
