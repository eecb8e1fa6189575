"""What the critique tasks are made of."""
