"""Projects: the jobs of many cases over many revisions."""
