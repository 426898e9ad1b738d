"""Episodes: the model calls tools, they answer, and it goes on."""
