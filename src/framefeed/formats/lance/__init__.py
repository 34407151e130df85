"""LeRobot datasets in Lance tables."""
