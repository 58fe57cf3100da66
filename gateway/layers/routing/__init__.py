"""Decides where a call goes: stage, model, shard and replica."""
