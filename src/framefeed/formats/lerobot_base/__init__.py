"""LeRobot's data model, whatever stores it. Folders, Lance and Paimon each implement its `Storage`."""
