"""Typed columns to named bits."""
