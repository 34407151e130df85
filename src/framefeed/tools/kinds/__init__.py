"""An adapter for each kind of source that the commands take."""
