import pytest

from gateway.plan.loading.load import load
from gateway.plan.problems import PlanError

PLAN = """version: 1
upstreams:
  llm: {kind: openai, urls: ["http://vllm:8000"]}
pipelines:
  chat:
    budget_ms: 3000
    stages:
      - name: answer
        upstream: llm
        budget_ms: 2000
"""


@pytest.fixture
def read(tmp_path):
    def reader(contents, **environment):
        path = tmp_path / "plan.yaml"
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return load(path, environment)

    return reader


def test_a_blank_upstream_is_a_mistake_and_a_stated_null_is_the_applications_time(read):
    with pytest.raises(PlanError, match=":9: `upstream` is blank"):
        read(PLAN.replace("upstream: llm", "upstream:"))
    assert read(PLAN.replace("upstream: llm", "upstream: null")).plan.pipelines["chat"].stages[0].upstream is None


@pytest.mark.parametrize(
    "contents",
    [
        "\ufeff" + PLAN.replace("\n", "\r\n"),
        PLAN.replace("\n", "\r"),
        PLAN.encode("utf-16"),
        PLAN.encode("utf-16-be"),
        f"---\n{PLAN}...\n",
        PLAN.rstrip(),
        PLAN.replace("version: 1\n", ""),
        PLAN.replace("3000", '"3000"').replace("2000", "'2000'"),
        PLAN.replace("3000", "3s").replace("2000", "2000ms"),
        PLAN.replace("3000", "3,000").replace("2000", "2.0 S"),
        PLAN.replace("openai", "OpenAI") + "        until: END\n        optional: No\n",
        PLAN.replace('["http://vllm:8000"]', '"vllm:8000/"'),
        PLAN + "        owner:\n",
        "x-base: &base {upstream: llm, budget_ms: 1}\n" + PLAN.replace("upstream: llm\n", "<<: *base\n"),
        PLAN.replace('"http://vllm:8000"', "${URL}").replace("2000", "${UNSET:-2s}") + "# ${ALSO_UNSET}\n",
    ],
)
def test_a_plan_as_people_save_and_type_it_reads_like_a_clean_one(read, contents):
    assert read(contents, URL="http://vllm:8000").plan.model_dump() == read(PLAN).plan.model_dump()


def test_text_stays_text_and_static_json_keeps_its_types(read):
    more = "        model: 3.10\n        owner: no\n"
    more += "        fallback: {static: {json: {a: 1, b: '1', c: [true, null, no]}}}\n"
    (stage,) = read(PLAN + more).plan.pipelines["chat"].stages
    assert (stage.model, stage.owner) == ("3.10", "no")
    assert stage.fallback[0].static.document == {"a": 1, "b": "1", "c": [True, None, "no"]}


@pytest.mark.parametrize(("typed", "seconds"), [("0", 0), ("0.5", 0.5), ("'30'", 30), ("250ms", 0.25), ("2 min", 120)])
def test_seconds_are_read_with_or_without_a_unit(read, typed, seconds):
    (stage,) = read(PLAN + f"        cache: {{ttl_s: {typed}}}\n").plan.pipelines["chat"].stages
    assert stage.cache.ttl_s == seconds


def with_targets(targets):
    return PLAN.replace("    stages:", f"    targets: {targets}\n    stages:")


@pytest.mark.parametrize("typed", ["0.995", "99.5%", "'99.5 %'", "99.5"])
def test_a_share_is_read_as_a_fraction_or_in_percent(read, typed):
    assert read(with_targets(f"{{on_time: {typed}}}")).plan.pipelines["chat"].targets.on_time == 0.995


@pytest.mark.parametrize(
    ("targets", "words"),
    [
        *((f"{{on_time: {typed}}}", "99.5%") for typed in ("1", "100%", "0.99%", "nan", "most", "-1")),
        ("{p90_ms: 1}", "p50_ms, p95_ms, p99_ms"),
        ("3000", "p50_ms: 1500"),
    ],
)
def test_a_target_that_makes_no_sense_is_refused(read, targets, words):
    with pytest.raises(PlanError, match=words):
        read(with_targets(targets))


@pytest.mark.parametrize(
    ("targets", "words"), [("{p50_ms: 2s, p99_ms: 1s}", "above the p99"), ("{p99_ms: 4s}", "above the budget")]
)
def test_targets_that_contradict_the_plan_get_a_warning(read, targets, words):
    (warning,) = read(with_targets(targets)).warnings
    assert words in str(warning)


def test_a_variable_cannot_change_the_plans_structure(read):
    plan = read(PLAN + "        owner: ${WHO}\n", WHO="a: b\n  #c").plan
    assert plan.pipelines["chat"].stages[0].owner == "a: b\n  #c"


BOMB = "x-0: &0 [a, a]\n" + "".join(f"x-{n + 1}: &{n + 1} [{', '.join([f'*{n}'] * 9)}]\n" for n in range(20))


@pytest.mark.parametrize(
    ("contents", "line", "words"),
    [
        (PLAN.replace("2000", "3500"), 6, ["3000 ms", "3500 ms", "Cut 500 ms"]),
        (PLAN.replace("upstream: llm", "upstream: lmm"), 9, ["lmm", "Did you mean 'llm'?"]),
        (PLAN.replace("openai", "opnai"), 3, ["Did you mean 'openai'?"]),
        (PLAN.replace("urls", "url"), 3, ["Did you mean 'urls'?"]),
        (PLAN + "        optoinal: true\n", 11, ["Did you mean 'optional'?"]),
        (PLAN + "        borrow: true\n", 11, ["belongs under pipelines"]),
        (PLAN + "        bundle: {}\n", 11, ["'bundle' is not known"]),
        (PLAN + "        budget_ms: 300\n", 11, ["already set on line 10"]),
        (PLAN + "        min_ms: 2500\n", 11, ["above"]),
        (PLAN + "        max_ms: 100\n", 11, ["below"]),
        (PLAN + "        after: [answer]\n", 11, ["not listed before it"]),
        (PLAN + "        fallback: [skpi]\n", 11, ["Did you mean 'skip'?"]),
        (PLAN + "        fallback: [{static: {}}]\n", 11, ["`json` or `text`"]),
        (PLAN + "      - {name: answer, budget_ms: 1}\n", 11, ["already has a stage"]),
        (PLAN + "\tmode: observe\n", 11, ["tabs"]),
        (f"```yaml\n{PLAN}```\n", 1, ["Markdown"]),
        (PLAN.replace("version: 1", "version:\xa01"), 1, ["no-break space"]),
        (PLAN.replace("3000", "3"), 6, ["Did you mean 3s?"]),
        (PLAN + "        fallback: [{static: Sorry}]\n", 11, ["{text:"]),
        (PLAN + "        fallback: [{static: {text: Sorry, too slow.}}]\n", 11, ["in quotes"]),
        (PLAN.replace("http://vllm:8000", "$LLM"), 3, ["${NAME}"]),
        (PLAN.replace("http://vllm:8000", "http://a/,http://b/"), 3, ["as a list"]),
        (PLAN.replace('"http://vllm:8000"', "\u201chttp://vllm\u201d"), 3, ["straight quotes"]),
        (PLAN + "        fallback: [{upstream: lm}]\n", 11, ["Did you mean 'llm'?"]),
        (PLAN + "        fallback: [{model: small}]\n", 11, ["`upstream`"]),
        (PLAN + "        fallback: [small-llm]\n", 11, ["{upstream: NAME}"]),
        (PLAN + "        hedge: {quantile: 95}\n", 11, ["quantile", "less than 1"]),
        (PLAN + "        retry: {atempts: 2}\n", 11, ["Did you mean 'attempts'?"]),
        (PLAN + "        breaker: {open_s: 0}\n", 11, ["above 0"]),
        (PLAN + "        cache: {ttl_s: long}\n", 11, ["seconds"]),
        (
            PLAN.replace("s:\n  llm", "s:\n  v: {kind: http, urls: v}\n  llm") + "        fallback: {upstream: v}\n",
            12,
            ["same kind"],
        ),
        (PLAN + "        retry: 3\n", 11, ["{attempts: 3}"]),
        (PLAN + "        cache: false\n        fallback: [cache]\n", 11, ["would store answers"]),
        (PLAN.replace("2000", "soon"), 10, ["not a time", "1.5s"]),
        (PLAN.replace("2000", "0"), 10, ["above 0"]),
        (PLAN.replace("2000", "automatic"), 10, ["not a time", "or auto"]),
        (PLAN.replace("2000", "auto") + "        min_ms: 9\n        max_ms: 8\n", 11, ["above max_ms"]),
        (PLAN.replace("2000", "3000") + "      - {name: more, upstream: llm}\n", 6, ["each auto stage", "Cut 1 ms"]),
        (PLAN.replace("http://vllm:8000", "${NOT_SET}"), 3, ["NOT_SET"]),
        (PLAN.replace("http://", "grpc://"), 3, ["not an HTTP URL"]),
        (PLAN.replace("version: 1", "version: 2"), 1, ["version 1"]),
        (PLAN.replace("answer", "réponse").encode("latin-1"), 8, ["UTF-8"]),
        ("", 1, ["empty"]),
        ("# nothing yet\n", 1, ["empty"]),
        ("- a\n", 1, ["mapping"]),
        (BOMB, 6, ["expands"]),
        ("a: &a [*a]\n", 1, ["alias"]),
        ("a: " + "[" * 5000, 1, ["nest"]),
        ("#" * (2 << 20), None, ["1 MB"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_mistake_gets_its_line_cause_and_fix(read, contents, line, words):
    with pytest.raises(PlanError) as raised:
        read(contents)
    (problem,) = raised.value.problems
    assert problem.line == line and problem.fix and all(word in str(problem) for word in words)


@pytest.mark.parametrize(
    "upstream",
    [
        'urls: ["http://me:s3cret@vllm"]',
        'urls: [a], headers: {Key: "s3cret\\nx"}',
        'urls: [a], headers: {Key: "s3cret}',
    ],
)
def test_no_message_repeats_a_secret(read, upstream):
    with pytest.raises(PlanError) as raised:
        read(PLAN.replace('urls: ["http://vllm:8000"]', upstream))
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (PLAN + "        stream_ms: 9s\n", "`stream_ms` has no effect"),
        (PLAN + "        first_token_ms: 2s\n", "never gets more than 2000 ms"),
        (PLAN + "        max_ms: 9s\n", "never gets more than 3000 ms"),
        (PLAN + "        idempotent: true\n", "knows which of its routes"),
        (PLAN + "        partial: false\n        tokens: {min: 5}\n", "nothing is capped"),
        (PLAN + "        optional: true\n        min_ms: 5\n", "nothing is kept"),
        (PLAN + "        fallback: [{static: {json: 1}}, skip]\n", "never reached"),
        (PLAN + "      - {name: render, budget_ms: 5, fallback: [skip]}\n", "never called"),
        (PLAN.replace("openai", "triton") + "        optional: true\n", "static"),
        (PLAN.replace("openai", "triton") + "        fallback: [{static: {text: a}}]\n", "cannot answer"),
        (PLAN.replace(":8000", ":8000/v1/chat/completions"), "Write http://vllm:8000."),
        (PLAN.replace("openai", "http") + "        hedge: {}\n", "only on GET"),
        (PLAN + "        hedge: {after_ms: 5s}\n", "never gets more"),
        (PLAN + "        retry: {attempts: 1}\n", "counts the first"),
        (PLAN + "        cache: {stale_s: 9}\n", "only the cache fallback"),
        (PLAN.replace("kind:", "keep_warm_s: 9, kind:"), "no warm_up"),
        (PLAN + "        fallback: [skip, cache]\n", "Put `cache` first"),
        (PLAN + "        last_call_ms: 9s\n", "never call a tool"),
        (PLAN.replace("upstreams:\n", "upstreams:\n  spare: {kind: http, urls: a}\n"), "No stage calls"),
        (PLAN.replace("3000", "3000\n    borrow: true") + "        max_ms: 2000\n", "max_ms is its budget_ms"),
        (PLAN + "      - name: render\n", "cannot be learned"),
        (PLAN.replace("3000", "1000\n    mode: observe"), "adds up to 2000 ms"),
    ],
    ids=lambda value: value if "\n" not in value else "",
)
def test_a_setting_that_cannot_act_gets_a_warning(read, contents, words):
    (warning,) = read(contents).warnings
    assert words in str(warning) and warning.line


@pytest.mark.parametrize("key", ["hedge", "retry", "cache", "batch"])
def test_a_mechanism_with_no_value_is_off_and_gets_a_warning(read, key):
    plan, (warning,), *_ = read(f"{PLAN}        {key}:\n")
    assert getattr(plan.pipelines["chat"].stages[0], key) is None
    assert f"Write `{key}: true`" in str(warning) and warning.line == 11


def with_upstream(upstream, pools="{}", stage=""):
    return PLAN.replace('{kind: openai, urls: ["http://vllm:8000"]}', f"{{{upstream}}}") + f"{stage}pools: {pools}\n"


LLM, SHARDS = "kind: openai, urls: a", "shards: [{urls: a}, {urls: b}]"


@pytest.mark.parametrize(("typed", "limit"), [("4", 4), ("'4'", 4), ("4.0", 4), ("Auto", "auto")])
def test_a_limit_is_a_number_or_auto(read, typed, limit):
    assert read(with_upstream(f"{LLM}, max_concurrency: {typed}")).plan.upstreams["llm"].max_concurrency == limit


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        *((with_upstream(f"{LLM}, max_concurrency: {typed}"), "or auto") for typed in ("0", "1.5", "many", "true")),
        (with_upstream("kind: openai"), "`urls` is missing"),
        (with_upstream(f"{LLM}, pool: gpu", "{gpu0: {}}"), "Did you mean 'gpu0'"),
        (with_upstream(f"{LLM}, pool: g, max_concurrency: 2", "{g: {}}"), "both a pool and"),
        (with_upstream(f"{LLM}, preempt: true"), "belongs under pools"),
        (with_upstream(f"{LLM}, pool: g", "{g: {max_concurrency: 2, reserve: 2}}"), "reserves all"),
        (with_upstream(f"{LLM}, forward: [priorty]"), "Did you mean 'priority'"),
        (with_upstream(f"kind: openai, {SHARDS}"), "cannot be merged"),
        (with_upstream(f"kind: http, {SHARDS}"), "how to merge"),
        (with_upstream(f"kind: qdrant, urls: c, {SHARDS}"), "both urls and shards"),
        (with_upstream(f"kind: qdrant, min_shards: 3, {SHARDS}"), "only 2 shards"),
        (with_upstream("kind: qdrant, shards: [a, b]"), "urls: "),
    ],
)
def test_a_mistake_about_capacity_is_named(read, contents, words):
    with pytest.raises(PlanError, match=words):
        read(contents)


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (with_upstream(LLM, stage="        priority: high\n"), "neither a queue nor `forward`"),
        (with_upstream(f"{LLM}, forward: timeout"), "no field for a timeout"),
        (with_upstream(LLM, "{g: {}}"), "No upstream is in pool"),
        (with_upstream(f"{LLM}, pool: g", "{g: {reserve: 1}}"), "no call can use"),
        (with_upstream("kind: qdrant, urls: a, pool: g", "{g: {preempt: true}}"), "no generation"),
        (with_upstream("kind: qdrant, urls: a", stage="        batch: {}\n"), "are batched"),
        (with_upstream("kind: qdrant, urls: a, min_shards: 1"), "has no shards"),
        (with_upstream("kind: qdrant, shards: [{urls: a}, {urls: a}]"), "a URL twice"),
        (with_upstream(f"kind: http, merge: {{}}, {SHARDS}"), "refuse every POST"),
        (with_upstream(f"kind: http, merge: {{}}, {SHARDS}", stage="        idempotent: true\n"), "is a write"),
        (with_upstream(LLM, stage="        batch: {window_ms: 9000}\n"), "as long as its budget"),
    ],
)
def test_a_setting_for_capacity_that_cannot_act_gets_a_warning(read, contents, words):
    (warning,) = read(contents).warnings
    assert words in str(warning)
