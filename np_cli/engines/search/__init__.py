"""The Roofline, and the search for the fastest precision mix that vLLM can serve."""
