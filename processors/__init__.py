"""What happens to events after the gateway has recorded them."""
