"""Adapters to other frameworks. Import the one you need: `agron` or `transformers`."""
