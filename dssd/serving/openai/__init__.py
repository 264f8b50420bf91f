"""The OpenAI API, on the same worker as the page."""
