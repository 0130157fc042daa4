"""A worker's measurements and Prometheus metrics."""
