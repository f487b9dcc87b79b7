"""`gpt2tool plot`: from the logs of runs to pictures and TensorBoard events."""
