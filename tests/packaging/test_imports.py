"""`lint-imports` holds the order of the packages. This holds the order within each."""

from graphlib import TopologicalSorter

import grimp


def test_no_import_is_circular_even_for_typing_or_within_a_function():
    graph = grimp.build_graph("trigger_tools", "strategies", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())
    assert order.index("trigger_tools.defences.rebuild") < order.index("trigger_tools.trainers.removal")
