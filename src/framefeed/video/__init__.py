"""Video containers as streams for the engine, and the fronts built on them."""
