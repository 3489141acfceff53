"""From text to token ids and back: a codec around one module for each kind of tokenizer."""
