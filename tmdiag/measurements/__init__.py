"""The report's eight measurement groups, one module each, and the code that they share."""
