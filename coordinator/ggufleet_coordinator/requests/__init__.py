"""A request from its validation to its reply's output."""
