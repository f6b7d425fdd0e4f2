"""What only Python knows about a model: the objects and containers around its tensors. Go does the rest."""
