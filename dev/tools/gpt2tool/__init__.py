"""Prepares text, converts Hugging Face models and plots runs for the GPT-2 trainer."""

__version__ = "0.1.0"
