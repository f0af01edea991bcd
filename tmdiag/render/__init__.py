"""Rendering of reports and comparisons: `view` builds the content, and each format lays it out."""
