"""Turn observations into a report: breakdowns, holders and findings. Plain data in, plain data out."""
