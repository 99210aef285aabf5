import pytest

from batchmill.jobs import BatchmillError
from batchmill.jobs.evaluation.suites import generation
from batchmill.jobs.evaluation.suites.suite import SCORERS
from batchmill.jobs.evaluation.suites.tasks import Question

PERSON = {"type": "object", "required": ["age"], "properties": {"age": {"$ref": "#/$defs/age"}}}
PERSON["$defs"] = {"age": {"type": "integer", "minimum": 0}}


def task(scorer, **keys):
    return SCORERS[scorer](scorer=scorer, data="unused", prompt="{{ unused }}", **keys)


@pytest.mark.parametrize(
    ("scorer", "keys", "text", "answer", "is_right"),
    [
        ("exact_match", {}, " New  York\n", "New York", True),
        ("exact_match", {}, "Zu\u0308rich", "Z\u00fcrich", True),
        ("exact_match", {}, "paris", "Paris", False),
        ("exact_match", {}, "Paris.", "Paris", False),
        ("exact_match", {"ignore_case": True}, "STRASSE", "Straße", True),
        ("exact_match", {"ignore_punctuation": True}, "“Paris.”", "Paris", True),
        ("exact_match", {"any_of": True}, "NYC", '["New York", "NYC"]', True),
        ("exact_match", {"any_of": True}, "NYC", "['New York', 'NYC']", True),
        ("exact_match", {}, "1", "[1, 2]", False),
        ("number", {}, "3 + 4 = 7, so $1,250.00.", "2 * 625\n#### 1250", True),
        ("number", {}, "It is 18. No: 19", "18", False),
        ("number", {}, "It is -$5", "-5", True),
        ("number", {}, "It is \u22125", "5", False),
        ("number", {}, "pages 3-5", "5", True),
        ("number", {}, "1,2,3", "3", True),
        ("number", {}, "about .5", "0.50", True),
        ("number", {}, "So...5", "5", True),
        ("number", {}, "1e3", "1,000", True),
        ("number", {}, "12.5", "\uff11\uff12\uff0e\uff15", True),
        ("number", {}, "none", "0", False),
        ("number", {}, "9" * 5000, "9", False),
        ("number", {}, "12345678901234567891", "12345678901234567890", False),
        ("number", {"tolerance": 0.1}, "3.2", "3.1", True),
        ("number", {"tolerance": 0.1}, "3.21", "3.1", False),
        ("number", {"pattern": "#### (.*)"}, "#### 4\nNext: 9", "4", True),
        ("number", {"pattern": "#### (.*)"}, "4", "4", False),
        ("regex", {"pattern": r"^\d{4}$"}, "1999", "", True),
        ("regex", {"pattern": r"^\d{4}$"}, "in 1999", "", False),
        ("regex", {"pattern": r"is \(?([A-D])", "answer": "x"}, "It is (B).", "B", True),
        ("regex", {"pattern": r"is \(?([A-D])", "answer": "x"}, "It is (B).", "C", False),
        ("json_schema", {"schema": PERSON}, ' {"age": 3}\n', "", True),
        ("json_schema", {"schema": PERSON}, '{"age": -3}', "", False),
        ("json_schema", {"schema": PERSON}, '{"age": 3', "", False),
        ("json_schema", {"schema": '{"type": "number"}'}, "NaN", "", False),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_generated_answer_is_judged(scorer, keys, text, answer, is_right):
    judgement = task(scorer, **keys).judge(Question("?", answer), [{"text": text}])
    assert judgement == (text, [(is_right, 1)])


@pytest.mark.parametrize(
    ("answer_is", "answer"), [("text", "1"), ("index", "2"), ("index", "2.0"), ("letter", "c")]
)
def test_the_right_choice_may_be_named_in_three_ways(answer_is, answer):
    filled = {"prompt": "?", "choices": '[3, "", 1]', "answer": answer}
    assert task("multiple_choice", answer_is=answer_is).question(filled) == ("?", "1", ["3", "1"])


def test_a_runaway_pattern_is_stopped(monkeypatch):
    monkeypatch.setattr(generation, "_MATCH_SECONDS", 0.05)
    with pytest.raises(BatchmillError, match="too slow"):
        task("regex", pattern=r"^(a|aa)+$").judge(Question("?"), [{"text": "a" * 200 + "b"}])


def test_normalizing_forgives_a_long_choice():
    def echoed(ending, logprob):
        scores = {"token_logprobs": [None, -50.0, logprob], "text_offset": [0, 1, 2]}
        return {"text": f"Q:{ending}", "logprobs": scores}

    question = Question("Q:", "a long one", ["no", "a long one"])
    judged = task("multiple_choice").judge(question, [echoed(" no", -2), echoed(" a long one", -5)])
    assert judged == ("no (normalized: a long one)", [(0, 1), (1, 1)])
