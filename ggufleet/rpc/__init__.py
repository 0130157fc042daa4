"""What clients and servers share of gRPC: channels, options, credentials and status codes."""
