"""The schemas of a report, their migrations, and comparisons of reports and revisions."""
