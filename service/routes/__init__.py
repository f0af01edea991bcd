"""The HTTP routes for reports, jobs and health, and the helpers that all routes share."""
