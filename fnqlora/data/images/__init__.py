"""From a row's images to their tokens, and to the features that a frozen tower gives for them."""
