"""Jobs: their schemas, storage, scheduling and execution."""
