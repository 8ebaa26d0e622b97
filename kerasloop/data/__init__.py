"""Sources, which read the user's data as blocks of NumPy arrays, and the feed that holds them."""
