"""What the commands and `ff.check` ask of any source, and the checks that all formats share."""
