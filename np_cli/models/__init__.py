"""Finding, reading, converting and running each kind of model."""
