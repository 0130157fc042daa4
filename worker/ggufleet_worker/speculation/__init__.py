"""Drafts tokens for a step to check. A draft counts only if the model draws the same token."""
