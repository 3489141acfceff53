"""Text in, text out: the translator, with documents, streaming and alignments."""
