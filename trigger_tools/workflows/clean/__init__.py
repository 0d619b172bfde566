"""`clean_model`: its attempts and their tests, the options of each stage, its folder, and the files that it mends."""
