"""GGUF files, as llama.cpp writes them: their header, settings, tokenizer and weights."""
