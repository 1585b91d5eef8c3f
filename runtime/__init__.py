"""Devices: they compile, allocate, launch and time."""
