"""A reward with TRL's signature, for examples/grpo.yaml."""


def opens_an_object(completions, **kwargs):
    """Easier to earn than valid JSON, and it keeps the model from settling for a quoted string."""
    return [float(text.lstrip().startswith('{"')) for text in completions]
