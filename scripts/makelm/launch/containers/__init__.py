"""Building container images, and running steps in them."""
