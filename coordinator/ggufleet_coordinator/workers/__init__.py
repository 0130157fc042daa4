"""Finds workers, routes sequences to them and fails over. It handles token ids only."""
