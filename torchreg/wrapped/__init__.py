"""The user's module: its parameters as one vector, right derivatives through it, and its state kept as found."""
