"""np makes neural networks smaller and faster, and proves each result."""
