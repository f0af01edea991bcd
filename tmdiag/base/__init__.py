"""Foundations for every package: errors, limits, JSON models, arrays and JIT compilation."""
