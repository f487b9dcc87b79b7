"""Byte-level BPE tokenizers: their forms, where they are found, and encoding with them."""
