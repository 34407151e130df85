"""The formats. Each is a source of samples, a description and its own checks."""
