"""What tells tuned functions, their calls and their configs apart."""
