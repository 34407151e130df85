"""Mixtures: several datasets as one, whose batches are each decoded from one plan."""
