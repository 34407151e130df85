"""Media, datasets and servers that tests, benchmarks and the demo make for themselves."""
