"""The machine that np runs on: its processors, its memory, and worker processes."""
