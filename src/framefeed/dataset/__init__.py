"""The one `Dataset`, which every format is read through."""
