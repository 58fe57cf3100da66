"""The HTTP/1.1 listener: an asyncio protocol over httptools."""
