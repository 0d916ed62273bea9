"""What executes models, and the machine it runs on."""
