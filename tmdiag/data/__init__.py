"""The request, its labels and table schema, and the validated `Dataset`."""
