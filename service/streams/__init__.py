"""Live streams: their routes, storage and processing."""
