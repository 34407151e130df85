"""ROS 1 bags of version 2.0, as http://wiki.ros.org/Bags/Format/2.0 lays them out."""
