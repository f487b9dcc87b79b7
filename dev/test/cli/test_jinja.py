"""The trainer's Jinja interpreter gives what jinja2 gives, or refuses."""

# ruff: noqa: E501

import random

import pytest
from gpt2tool.chat import ChatTemplate
from gpt2tool.errors import ToolError
from open_models import output_lines

TEMPLATES = r"""
{{ 'a\n\t\x41\u00e9' "b" }} {{ 7 // -2 }} {{ -7 % 3 }} {{ 1 + 2 * 3 ~ 'x' if false else 4 - 1 }} {{ (1, 2)[1] }} {{ (',') }}
{{ 'é東🦙'[::-1] }} {{ 'é東🦙' | length }} {{ 'abcdef'[-9:4:2] }} {{ [1, 2, 3][5] }} {{ [[1]].0 | first }} {{ 'ab' * 2 }}
{{ {'a': {'b': [1, none, true, 'é"\n\x01']}, 'c': {}} | tojson }} {{ {'b': [1, []], 'a': {'c': 2}} | tojson(indent=2) }}
{{ '\xa0\x1c a\u3000\u200b' | trim }}|{{ 'éxaxé'.strip('xé') }}|{{ 'a,b,,c'.split(',', 2) | join('-') }}|{{ 'aaa'.replace('a', 'bc', 2) }}
{{ 'ab'.startswith(('x', 'a')) }} {{ 'ab'.endswith('abc') }} {{ 'aB' | capitalize }} {{ '-'.join(['a', 'b']) | upper }}
{% set x = 1 %}{% for i in range(3) %}{{ x }}{% set x = 5 %}{{ x }}{{ loop.previtem }}{{ loop.revindex }}{% endfor %}{{ x }}
{% set n = namespace(x=0) %}{% for i in range(9, 0, -2) if i != 7 %}{% if i == 5 %}{% continue %}{% elif i == 1 %}{% break %}{% endif %}{% set n.x = n.x + i %}{% endfor %}{{ n.x }}
{% for k, v in {'b': 1, 'a': 2}.items() %}{{ k }}{{ v }}{% else %}no{% endfor %}{% for i in nothing %}{% else %}none{% endfor %}
{% macro f(n, end='.') %}{{ n }}{{ f(n - 1, end=end) if n else end }}{% endmacro %}{{ f(3) }}{{ f(1, '!') | length }}
{% set text %} a {{ 1 }} {% endset %}[{{ text | trim }}]{% generation %}b{% endgeneration %}
{{ nothing | default('a') }}{{ '' | default('b', true) }}{{ none | default('c') }}{{ {'a': 1}.get('b') }}{{ {'a': 1}.b is defined }}
{{ [{'r': 'a'}, {'r': 'b'}, {}] | selectattr('r', 'in', ['a', 'c']) | map(attribute='r') | list | length }}{{ [0, 1, 2] | reject | join }}
{{ not 1 == 2 }} {{ 'a' not in 'b' }} {{ 0 or 'x' }} {{ '' and 1 }} {{ 1 is not none and 3 is odd }} {{ 'b' >= 'a' }} {{ strftime_now is defined }}
""".strip().split("\n")


def ours(sources):
    return [line if line[:1] == "!" else bytes.fromhex(line).decode() for line in output_lines("", sources, "--jinja")]


def theirs(source):
    try:
        return ChatTemplate(source, "", {}).render([])
    except ToolError:
        return None


def test_the_language():
    assert ours(TEMPLATES) == [*map(theirs, TEMPLATES)]


def test_white_space_around_tags():
    rng = random.Random(1)

    def tag(opener, inside, closer):
        signs = ["", "", "-", "+"]
        space = "".join(rng.choices([" ", "\n", "\t", "x", "\xa0"], k=rng.randrange(4)))
        return f"{opener}{rng.choice(signs)} {inside} {rng.choice(signs[: 3 + (closer != '}}')])}{closer}{space}"

    kinds = [("{{", "1", "}}"), ("{%", "set a = 1", "%}"), ("{#", "c", "#}")]
    sources = [rng.choice(["", " ", "a\n "]) + "".join(tag(*rng.choice(kinds)) for _ in range(3)) for _ in range(400)]
    assert ours(sources) == [*map(theirs, sources)]


def test_random_expressions_agree_or_are_refused():
    rng = random.Random(1)
    atoms = ["0", "2", "-1", "true", "none", "nothing", "''", "' aé '", "[]", "[1, 'a']", "(2, 0)", "{'a': 2}"]
    forms = ["{} " + sign + " {}" for sign in ["+", "-", "*", "//", "%", "~", "==", "<", "in", "not in", "and", "or"]]
    forms += ["not {}", "({})", "({})[{}]", "({})[{}:{}]", "({} if {} else {})", "({}).a"]
    forms += ["{} | " + name for name in ["length", "trim", "first", "last", "join", "tojson", "string", "default(1)"]]
    forms += ["({} is " + name + ")" for name in ["string", "iterable", "sequence", "mapping", "number", "defined"]]

    def expression(depth):
        return rng.choice(forms).format(*(expression(depth - 1) for _ in range(3))) if depth else rng.choice(atoms)

    sources = ["{{ " + expression(rng.randrange(1, 3)) + " }}" for _ in range(1500)]
    rendered = {source: text for source, text in zip(sources, ours(sources), strict=True) if text[:1] != "!"}
    assert len(rendered) > 400
    assert rendered == {source: theirs(source) for source in rendered}


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("\n\n{{ 'a' | wordwrap }}", "line 3: the filter 'wordwrap'"),
        ("{% include 'a' %}", "the tag 'include'"),
        ("{{ 'a'.zfill(2) }}", "the method 'zfill'"),
        ("{{ 1 is callable }}", "the test 'callable'"),
        ("{{ lipsum() }}", "the function 'lipsum'"),
        ("{{ 1.5 }}", "a fraction"),
        ("{{ a.b }}", "the undefined 'a'"),
        ("{% if a %}", "endif is missing"),
        ("{{ 'a", "not closed"),
        ("{{ raise_exception('no system role') }}", "it says: no system role"),
        ("{{ 9223372036854775807 + 1 }}", "64-bit"),
        ("{{ " + "(" * 9999 + " }}", "nested too deeply"),
        ("{{ 1" + "+1" * 9999 + " }}", "too long"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "too deeply"),
        ("{% set n = namespace(a=0) %}{% for i in range(99) %}{% set n.a = [n.a] %}{% endfor %}", "nested over"),
        ("{% set n = namespace(a='a') %}{% for i in range(99) %}{% set n.a = n.a + n.a %}{% endfor %}", "too much"),
        (
            "{% set a = 'a' * 99999 %}{% for i in range(999) %}{% for j in range(999) %}{{ a in a }}{% endfor %}{% endfor %}",
            "too much",
        ),
    ],
    ids=lambda text: text[:20],
)
def test_what_is_refused_is_named(source, words):
    assert words in ours([source])[0]
