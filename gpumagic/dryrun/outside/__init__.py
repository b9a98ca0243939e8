"""Keep a simulation away from servers and other processes, while ordinary code that uses them goes on running."""
