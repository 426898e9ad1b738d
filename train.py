"""`python train.py FLAGS` is `fnqlora train FLAGS`."""

import sys

from fnqlora.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
