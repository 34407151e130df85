"""Zarr stores that hold a replay buffer, as diffusion_policy and UMI write it."""

BESIDE_VIDEOS = "replay_buffer.zarr/"
"""Where the store lies in a recording of diffusion_policy's real robot."""
