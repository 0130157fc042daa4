"""Runs a coordinator and its workers as child processes."""
