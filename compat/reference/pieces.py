"""Cutting work into pieces, so that its temporary arrays have a bounded size."""


def runs(count: int, item_size: int, budget: int) -> list[slice]:
    """Cut `count` items into even runs of about `budget` elements, and at least one item."""
    if count * item_size <= budget:
        return [slice(0, count)] if count else []
    pieces = max(1, -(-count // max(1, budget // max(1, item_size))))
    pieces += pieces % 2 if pieces > 1 else 0  # so that two threads finish together
    step = max(1, -(-count // pieces))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]
