from gateway.cli.plans import check

PLAN = """\
upstreams:
  llm: {kind: openai, urls: http://llm}
  guard: {kind: http, urls: http://guard}
pipelines:
  chat:
    budget_ms: 2000
    stages:
      - {name: answer, upstream: llm, budget_ms: auto}
      - {name: safety, upstream: guard}
"""


def test_auto_budgets_are_shown_as_their_first_guesses(tmp_path, capsys):
    (plan := tmp_path / "plan.yaml").write_text(PLAN)
    check.run(plan, live=False)
    said = capsys.readouterr().out
    assert all(words in said for words in ("auto: 1500 ms", "auto: 500 ms", "answer takes the rest", "is valid."))
