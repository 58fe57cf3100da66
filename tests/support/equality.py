"""Compares an assembled answer with the server's own: every non-null field, ids and timings aside."""

# How much of a prompt was cached depends on which of the two requests came first.
_DIFFERS_BY_NATURE = {"id", "call_id", "created", "created_at", "completed_at", "timings"}
_DURATIONS = {"total_duration", "load_duration", "prompt_eval_duration", "eval_duration"}
_CACHE_COUNTS = {"cached_tokens", "cached_tokens_per_turn", "cache_read_input_tokens"}


def differences(own, assembled, path=""):
    if isinstance(own, dict) and isinstance(assembled, dict):
        keys = sorted({*own, *assembled} - _DIFFERS_BY_NATURE - _DURATIONS - _CACHE_COUNTS)
        return [each for key in keys for each in differences(own.get(key), assembled.get(key), f"{path}.{key}")]
    if isinstance(own, list) and isinstance(assembled, list) and len(own) == len(assembled):
        pairs = enumerate(zip(own, assembled, strict=True))
        return [each for index, pair in pairs for each in differences(*pair, f"{path}[{index}]")]
    return [] if own == assembled else [f"{path}: {own!r} became {assembled!r}"]
