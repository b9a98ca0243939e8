"""One small function per kind of finding. Each takes the evidence and yields what it finds."""
