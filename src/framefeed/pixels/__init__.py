"""Augmentation: its settings, its draws, and the compiled kernel that applies them."""
