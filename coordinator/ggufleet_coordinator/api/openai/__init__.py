"""OpenAI's request and reply shapes."""
