"""A module per library, which reads a model without importing it, and generates training code."""
