"""The HTTP/1.1 client: an asyncio protocol over httptools."""
