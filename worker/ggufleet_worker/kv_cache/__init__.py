"""Decides which device memory holds each sequence's past."""
