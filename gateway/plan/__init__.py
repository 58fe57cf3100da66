"""The YAML plan: its schema, its loading and the allowance formula."""
