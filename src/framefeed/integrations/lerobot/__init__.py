"""`framefeed train`: lerobot's own trainer, on any of our datasets."""
