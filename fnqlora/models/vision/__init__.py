"""Images: what one is to a model, the tower that turns it into features, and how those enter a pass."""
