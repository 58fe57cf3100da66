"""The text-generation APIs: their token limits, their streams and their valid endings."""
