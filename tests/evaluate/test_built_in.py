import collections

import pytest

from fnqlora.data.replies import Reply
from fnqlora.evaluate import built_in


@pytest.mark.parametrize(
    ("given", "expected", "score"),
    [
        ('{"b": 2.0,"a":[1, {"x": null}]}', '{"a": [1, {"x": null}], "b": 2}', 1),
        ('{"a": 1, "b": {"c": 1, "d": 3}}', '{"a": 1, "b": {"c": 1, "d": 2}}', 2 / 3),
        ('{"a": 1, "z": 0}', '{"a": 1, "b": 2}', 1 / 3),
        ('{"a": true, "b": "1"}', '{"a": 1, "b": 1}', 0),
        ('{"a": [2, 1]}', '{"a": [1, 2]}', 0),
        ("{}", "{}", 1),
        ("[]", "{}", 0),
        ('{"a": 1', '{"a": 1}', 0),
        ("[" * 100_000, "{}", 0),
    ],
    ids=lambda x: str(x)[:20],
)
def test_json_fields(given, expected, score):
    assert built_in.json_fields([Reply(given, "", [])], [expected]) == [pytest.approx(score)]


def test_tool_calls_tell_the_decision_the_name_and_the_arguments_apart():
    def calling(*calls):
        return Reply("text" * len(calls), "", [{"function": {"name": name, "arguments": x}} for name, x in calls])

    f, g = ("f", {"x": 1, "y": 2}), ("g", {})
    cases = [
        (calling(g, ("f", {"y": 2.0, "x": 1})), calling(f, g)),
        (calling(("f", {"x": True, "y": 2})), calling(f)),
        (calling(g), calling(f)),
        (calling(), calling(f)),
        (calling(f, f), calling(f)),
        (calling(f), calling()),
        (Reply("other words", "", []), calling()),
    ]
    episode = [calling(f).message, {"role": "tool", "content": "3"}, calling().message]
    assert built_in.tool_calls([calling()], [calling(f)], lambda *_: None, [episode]) == [1]
    logged = collections.defaultdict(list)
    assert built_in.tool_calls(*zip(*cases, strict=True), lambda name, x: logged[name].append(x)) == [
        1,
        0,
        0,
        0,
        0,
        0,
        1,
    ]
    assert logged == {"decision": [1, 1, 1, 0, 1, 0, 1], "name": [1, 1, 0, 0, 0], "arguments": [1, 0, 0, 0, 0]}
