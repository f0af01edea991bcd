"""The service's HTML pages. They show what the API has, and their forms post to it."""
