"""Every layout of one to four ranks, by kind."""

from tests.bench.layouts import Layout, layouts_of

ALL = [layout for ranks in (1, 2, 3, 4) for layout in layouts_of(ranks)]
TENSOR = [layout for layout in ALL if not layout.ep]
EXPERT = [layout for layout in ALL if layout.tp == 1]
BOTH = [layout for layout in ALL if layout.tp > 1 and layout.ep]
ONE_OF_EACH_KIND = [Layout(1, 3), Layout(3), Layout(2, 4)]
