"""The search for better machines: its space, the candidate evaluator and the local searches."""
