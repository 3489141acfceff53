"""Options, results, limits and errors, and the files that users give and get."""
