"""The lengths of fine-tuning examples, for both sides of the benchmark of packed data."""

import random

EXAMPLES = 4000


def example_lengths(longest: int) -> list[int]:
    """Log-normal, with a median of 300 tokens and a mean of about 400."""
    draw = random.Random(1).lognormvariate
    return [min(max(round(300 * draw(0, 0.8)), 8), longest) for _ in range(EXAMPLES)]
