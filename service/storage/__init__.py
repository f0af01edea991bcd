"""SQLite files with a format version."""
