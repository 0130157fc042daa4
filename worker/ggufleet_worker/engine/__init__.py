"""The loop that turns commands into steps, and steps into events."""
