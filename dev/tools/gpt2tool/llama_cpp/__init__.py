"""Export for llama.cpp and Ollama."""
