"""What is penalised, and how the penalty's derivatives are structured."""
