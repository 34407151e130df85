"""ROS 2 bags in SQLite, which rosbag2 wrote by default up to Humble."""
