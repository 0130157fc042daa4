"""The protocols that callers speak, each a thin adapter onto one request type."""
