from simstudy.rendering.colours import assign_colours


def test_assign_colours_is_distinct_and_order_invariant():
    names = ["joint", "oracle", *(f"custom_{index}" for index in range(6))]
    assert len(set(assign_colours(names).values())) == len(names)
    assert assign_colours(names) == assign_colours(reversed(names))
