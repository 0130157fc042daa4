"""Runs one model on several devices, each with a run of its layers."""
