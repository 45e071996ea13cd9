"""Tables, plots and a page from runs, result folders and published logs. Imports no torch."""
