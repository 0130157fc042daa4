"""A coordinator as one process, or as a dispatcher and the front ends that share its ports."""
