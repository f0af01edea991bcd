"""From an HTTP body to a validated study."""
