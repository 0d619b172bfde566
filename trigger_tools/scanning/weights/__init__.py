"""The scan of the weights: searches propose candidates, one test scores them, and one threshold gives the verdict."""
