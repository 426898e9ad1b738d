"""`python -m fnqlora`, which is how torchrun starts an installed copy."""

from fnqlora.cli import main

main()
