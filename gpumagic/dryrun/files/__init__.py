"""Keep a simulation from changing the user's files, while ordinary code that writes goes on running."""
