"""The public functions, composed from the other subpackages."""
