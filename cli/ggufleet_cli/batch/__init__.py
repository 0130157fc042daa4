"""Answers a file in OpenAI's batch format through the HTTP API."""
