"""The operations in plain NumPy, which both back ends are tested against."""
