"""Proposes stage budgets by replaying logged runs."""
