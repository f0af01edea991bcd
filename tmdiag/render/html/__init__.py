"""Self-contained HTML pages, which need no script and no network."""
