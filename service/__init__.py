"""HTTP, jobs, storage, streams, the command line and HTML, on top of `tmdiag`."""
