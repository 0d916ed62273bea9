"""The rewrite engine: what is known of a graph, how a rule edits it, and the loop that applies rules."""

PREFIX = "PatternHandler"  # of every handler's name
