"""OpenAI's protocol, over generation's running batch."""
