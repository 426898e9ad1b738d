"""What the user sees."""


def format_bytes(count: float) -> str:
    power = min(3, max(0, int(count).bit_length() - 1) // 10)
    return f"{count / 1024**power:.{min(power, 2)}f} {('B', 'KiB', 'MiB', 'GiB')[power]}"
