"""What a fitted model knows of its training rows and of its own uncertainty."""
