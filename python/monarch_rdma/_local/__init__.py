"""What only Python knows about memory in this process: where it lies, and what keeps it there."""
