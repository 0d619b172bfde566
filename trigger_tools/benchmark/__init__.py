"""One benchmark: victims, a runner, a store of cells, and the suites."""
