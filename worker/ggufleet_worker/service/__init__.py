"""The worker's gRPC service, and the health and shutdown of its process."""
