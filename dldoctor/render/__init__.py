"""Format results for the terminal, HTML, Markdown, Perfetto and experiment trackers."""
