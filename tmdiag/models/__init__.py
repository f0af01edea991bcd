"""Tuned models: an encoder and a trained machine that predict from raw rows."""
