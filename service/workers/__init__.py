"""Where work runs: child processes, the admission policy and the Dask cluster."""
