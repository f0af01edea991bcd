"""Tsetlin Machines: their settings, training, serialization and importers."""
