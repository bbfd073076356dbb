"""8- and 4-bit types, against the simulator."""

from tests.targets.cpu import narrow


def test_astype_rounds_and_saturates_as_the_chip_does():
    narrow.check_register_conversions()


def test_widening_loads_and_packing_stores():
    narrow.check_widening_loads_and_packing_stores()


def test_casts_of_tiles():
    narrow.check_tile_conversions()
