"""This package intercepts torch's operators to record their memory and work."""
