"""The YAML files that users write: their declarations, errors and scaffolds."""
