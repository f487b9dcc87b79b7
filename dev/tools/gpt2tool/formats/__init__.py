"""llm.c's binary files."""
