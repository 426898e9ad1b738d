"""Pure functions: the model seam, adapters, losses, optimizers and the step."""
