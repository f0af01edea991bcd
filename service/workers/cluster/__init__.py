"""Running a report's tasks on Dask workers."""
