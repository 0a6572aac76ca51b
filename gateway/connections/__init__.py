"""Each person's own account at a server: the stored connections, and the OAuth client that makes them."""
