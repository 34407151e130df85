"""Video containers as streams for the engine, and the public readers of one video."""
