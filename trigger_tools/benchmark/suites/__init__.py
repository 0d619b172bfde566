"""The suites. Each is its victims, the cells that it asks the runner for, and the tables that it makes of them."""
