"""The one reader that every command shares: from names of inputs to documents."""
