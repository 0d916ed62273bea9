"""Finding a user's model, and turning it into a folder that every later step can use."""
