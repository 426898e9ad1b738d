"""`fit`, the one loop, and the objectives that it trains for."""
