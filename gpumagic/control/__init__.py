"""Change a model reversibly: paths, freezing, schedules, offloading and recomputing."""
