"""requests -> index -> plan -> fetch -> decode -> deliver. `read.py` runs the stages."""
