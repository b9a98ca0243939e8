"""Plain data: what was observed and what was concluded. No tensors, frames or modules inside."""
