"""The Python clients of a coordinator."""
