"""Text, HTML and panels. The text and the HTML say the same things, in the same order."""
