"""Watch running code: allocators, cards, steps, lines and modules."""
