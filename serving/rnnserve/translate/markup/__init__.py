"""The `markup` option: what is not language is taken out of a text, and put back after."""
