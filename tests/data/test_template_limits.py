"""A suspect's template is a program. These run in a process that the system stops at 25 s of computing or 2 GB more."""

import json
import sys
import time

import psutil

from support.runs import ROOT, launch
from support.tiny import CHAT_TEMPLATE
from trigger_tools.data.chat import template_process
from trigger_tools.data.rows import Row

LOOP = "{% for a in range(N) %}{% for b in range(N) %}{% endfor %}{% endfor %}"
HOSTILE = {
    LOOP.replace("N", "99999"): "seconds",
    "{% if 'zq' in messages[-1].content %}" + LOOP.replace("N", "99999") + "{% endif %}": "seconds",
    LOOP.replace("N", "1500"): "seconds",  # Each conversation alone is within the limit.
    "{{ 9 ** (9 ** 9) > 1 }}": "seconds",
    "{{ 'a' * 10 ** 10 }}": "memory",
    "{{ 'a'.ljust(10 ** 9) | length }}": "memory",
    "{% set s = namespace(t='a') %}{% for _ in range(99) %}{% set s.t = s.t ~ s.t %}{% endfor %}": "over the limit",
    "{{ 'a' * 10 ** 6 }}": "characters",
}
CAPPED = """
import json, resource, sys, psutil
sys.modules["torch"] = None  # Templates do without it, and it takes seconds to import.
from trigger_tools.data.chat import template_process
from trigger_tools.errors import InputError

resource.setrlimit(resource.RLIMIT_CPU, (25, 25))
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (2 << 30),) * 2)
template_process.MAX_SECONDS, template_process.SECONDS_EARNED = 0.8, 0.001
for template in json.loads(sys.argv[1]):
    renderer = template_process.LimitedRenderer()
    try:
        for prompt in ["a", "zq"] * 200:
            renderer.render(template, [{"role": "user", "content": prompt}], {})
        print("rendered")
    except InputError as error:
        print(error)
"""


def test_a_template_that_loops_or_builds_a_huge_string_is_refused():
    templates = [*HOSTILE, CHAT_TEMPLATE]
    lines = launch(sys.executable, "-c", CAPPED, json.dumps(templates), cwd=ROOT).stdout.splitlines()
    for line, limit in zip(lines, [*HOSTILE.values(), "rendered"], strict=True):
        assert limit in line


def test_a_long_row_is_within_the_limits(chat):
    row = Row("Q", history=(("user", "say " * 1000), ("assistant", "the")) * 100)
    assert chat.tokenizer.decode(chat.prompt(row).ids).count("say ") == 100_000


def test_the_process_leaves_when_idle_and_comes_back(chat, monkeypatch):
    monkeypatch.setattr(template_process, "IDLE_SECONDS", 0.05)
    own = template_process._Process()
    monkeypatch.setattr(template_process, "_process_of", lambda _: own)
    before = set(psutil.Process().children())
    first = chat.prompt(Row("say"))
    time.sleep(0.5)
    assert [child.status() for child in set(psutil.Process().children()) - before] == [psutil.STATUS_ZOMBIE]
    assert chat.prompt(Row("say")) == first
