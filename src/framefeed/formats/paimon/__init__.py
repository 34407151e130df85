"""LeRobot datasets in Apache Paimon tables."""
