"""Finding the mistakes in a dataset's labels, and correcting them."""
