"""The parts of train.py: its configuration and its data."""
