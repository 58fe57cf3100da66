"""The trace is a record. A layer that decided by it would change its behaviour when a log entry changed."""

import ast
from pathlib import Path

import pytest

import gateway.layers

SOURCES = sorted(Path(gateway.layers.__file__).parent.rglob("*.py"))
WRITING = {"decide", "on_finish", "finish", "describe"}


def reads(source):
    """Only a listener that is given a finished trace, as an annotated argument, may read it."""
    tree, finished = ast.parse(source), set()
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        if any(each.annotation and ast.unparse(each.annotation) == "Trace" for each in function.args.args):
            finished |= set(ast.walk(function))
    uses = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and node not in finished)
    loads = (node for node in uses if isinstance(node.ctx, ast.Load) and node.attr not in WRITING)
    return [ast.unparse(node) for node in loads if ast.unparse(node.value).rpartition(".")[2] == "trace"]


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.stem)
def test_no_layer_reads_the_trace_of_a_call_under_way(path):
    assert reads(path.read_text()) == []


def test_a_read_would_be_found():
    assert reads("if call.trace.decisions: call.trace.error = None") == ["call.trace.decisions"]
