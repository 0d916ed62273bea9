"""The runtimes that np writes models for, one folder each."""
