"""`ff.check`: the faults of a dataset, a recording or a video, as data."""
