"""Making an NF4 base once, to be kept: calibration on data, and how far the result is from the original."""
