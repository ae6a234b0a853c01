"""Early stopping as a regularizer."""
