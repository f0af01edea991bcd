"""Online diagnosis of a machine while it trains: a twin machine, running scores and alerts."""
