"""Scoring of candidates: metrics, row dependence, cross-validation, trials and statistics."""
