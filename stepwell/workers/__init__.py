"""Long-lived workers, and the Ray actors that host them."""
