"""Find what keeps tensors alive, starting from the roots that it is given. It never runs the user's code."""
