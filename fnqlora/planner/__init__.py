"""Memory and traffic, predicted from shapes."""
