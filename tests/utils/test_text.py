from conceptry.utils.text import natural_order


def test_the_order_that_numbers_classes_is_fixed():
    names = ["001", "01", "1", "1.9", "1.10", "2", "10", "9" * 5000, "-1", "Z", "a3", "a10", "a²", "z", "é"]
    backwards = names[::-1]
    assert sorted(backwards, key=natural_order) == names


def test_decimals_are_ordered_by_their_value():
    names = ["w=0.25", "w=0.5", "w=4", "w=16"]
    backwards = names[::-1]
    assert sorted(backwards, key=lambda name: natural_order(name, decimals=True)) == names
