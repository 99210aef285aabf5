"""Seeded arithmetic word problems in English, with worked answers."""

import random

_PEOPLE = (
    ("Amara", "she"), ("Bruno", "he"), ("Carmen", "she"), ("Dmitri", "he"), ("Elena", "she"),
    ("Farid", "he"), ("Grace", "she"), ("Hugo", "he"), ("Ingrid", "she"), ("Jonas", "he"),
    ("Keiko", "she"), ("Liam", "he"), ("Maya", "she"), ("Noah", "he"), ("Olga", "she"),
    ("Pedro", "he"), ("Rosa", "she"), ("Sam", "he"), ("Tara", "she"), ("Victor", "he"),
)  # fmt: skip
_STOCKS = (
    ("bakery", "rolls"), ("farm", "eggs"), ("library", "books"), ("nursery", "seedlings"),
    ("workshop", "bolts"), ("post office", "stamps"), ("grocery", "apples"), ("museum", "tickets"),
    ("school", "pencils"), ("hotel", "towels"), ("market stall", "lemons"), ("pharmacy", "masks"),
    ("pottery", "mugs"), ("sports club", "balls"), ("toy shop", "kites"), ("theatre", "chairs"),
)  # fmt: skip
_TIMES = (
    "On Monday", "After lunch", "The next morning", "That evening", "A week later", "On Friday",
    "Before closing", "At the weekend", "Soon afterwards", "In the afternoon", "Two days later",
)  # fmt: skip
_OPENINGS = (
    "{name} works at a {place} and has {total} {things}.",
    "{name} counts {total} {things} in the store room of a {place}.",
    "{name} runs a {place}, where there are {total} {things} in stock.",
    "{total} {things} are kept at a small {place}, and {name} looks after them.",
)
_QUESTIONS = (
    "How many {things} does {name} have after all of this?",
    "How many {things} are there at the {place} in the end?",
    "What number of {things} should {name} report to the owner?",
)
# An operator, an event that applies it, and the answer's sentence about that event.
_STEPS = (
    ("+", "{they} buys {n} more", "Buying {n} more {things} makes"),
    ("+", "a supplier delivers another {n}", "With the delivery there are"),
    ("+", "{they} finds {n} others in a cupboard", "Adding those from the cupboard gives"),
    ("-", "{they} gives {n} of them to a neighbour", "After the gift, {name} has"),
    ("-", "{n} are damaged and thrown away", "Without the damaged {things}, that leaves"),
    ("-", "a visitor takes {n} home", "Once the visitor has gone, there remain"),
    ("*", "{they} orders enough to have {n} times as many", "The order raises the stock to"),
)


def word_problems(count, seed=0, steps=(2, 4)):
    """Each has a `question`, and an `answer` that ends with "#### " and the result.

    `steps` holds the fewest and the most operations in a problem, which set its length.
    """
    rng = random.Random(seed)
    return [_problem(rng, rng.randint(*steps)) for _ in range(count)]


def _problem(rng, steps):
    (name, they), (place, things) = rng.choice(_PEOPLE), rng.choice(_STOCKS)
    words = {"name": name, "they": they, "place": place, "things": things}
    total = rng.randint(20, 99)
    question, answer = [rng.choice(_OPENINGS).format(total=total, **words)], []
    for time in rng.sample(_TIMES, steps):
        operator, event, explanation = rng.choice(_STEPS)
        n = rng.randint(2, 4 if operator == "*" else max(2, min(total // 2, 60)))
        result = {"+": total + n, "-": total - n, "*": total * n}[operator]
        question.append(f"{time} {event.format(n=n, **words)}.")
        answer.append(f"{explanation.format(n=n, **words)} {total} {operator} {n} = {result}.")
        total = result
    question.append(rng.choice(_QUESTIONS).format(**words))
    return {"question": " ".join(question), "answer": "\n".join([*answer, f"#### {total}"])}
