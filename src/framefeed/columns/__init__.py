"""The column store: episodes' rows in one copy for a machine, and the Parquet files that they come from."""
