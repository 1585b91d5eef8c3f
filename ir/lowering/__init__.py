"""The passes from a scheduled kernel to a plan."""
