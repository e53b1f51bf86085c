"""Seeded random generators of texts, values and schemas, and an acceptance check."""

from grammars import Violation
from grammars.gbnf_parser.parser import parse_gbnf
from grammars.rules.chars import Chars
from grammars.rules.prefixes import PrefixCompleter
from grammars.rules.tree import Alt, Repeat, Rule, Seq


def generate_texts(gbnf, rng, count, budget=150):
    """Yield `count` random derivations of `gbnf`. After `budget` choices, each takes its shortest completion."""
    root = parse_gbnf(gbnf)
    prefixes = PrefixCompleter(root)
    for _ in range(count):
        pieces, pending, remaining = [], [root], budget
        while pending:
            match expr := pending.pop():
                case str():
                    pieces.append(expr)
                case Chars(ranges):
                    low, high = rng.choice(ranges)
                    pieces.append(chr(rng.choice([low, high, rng.randint(low, min(high, low + 90))])))
                case Seq(items):
                    pending += reversed(items)
                case Rule():
                    pending.append(expr.body)
                case Alt(items) if (remaining := remaining - 1) > 0:
                    pending.append(rng.choice(items))
                case Alt():
                    pieces.append(prefixes.find_shortest_text(expr))
                case Repeat(item, low, high):
                    limit = low + 3 if high is None else min(high, low + rng.choice([2, 2, 2, 70]))
                    pending += [item] * (rng.choice([low, limit, rng.randint(low, limit)]) if remaining > 0 else low)
        yield "".join(pieces)


def is_accepted(contract, text):
    """Return whether `text` is valid, and assert that the grammar agrees with the validator."""
    try:
        contract.validate(text)
    except Violation:
        assert not contract.admits(text), text
        return False
    assert contract.admits(text), text
    return True


def mutate_text(text, rng):
    """Apply at most one random insertion, deletion or substitution to `text`."""
    offset = rng.randrange(len(text) + 1)
    inserted = rng.choice(["", "", *' \n,"\\09-.aé中}]', text[offset : offset + 3]])
    return text[:offset] + inserted + text[offset + rng.randrange(2) :]


KEYS = ["a", "b", "ab", "c"]
SCALARS = [None, True, False, 0, 1, 2, 3, 6, -1, -4, 1.5, 0.25, -2.5, 10, "", "a", "b", "ab", "ba", "abc", "1", 'a"']
TYPES = ["object", "array", "string", "integer", "number", "boolean", "null"]
PATTERNS = ["^a", "b$", "b", "^[ab]*$", "^.$", "^(?!a)", r"\d"]


def generate_value(rng, depth=2):
    kind = rng.randrange(4) if depth else 0
    if kind == 2:
        return [generate_value(rng, rng.randrange(depth)) for _ in range(rng.randrange(4))]
    if kind == 3:
        return {key: generate_value(rng, rng.randrange(depth)) for key in rng.sample(KEYS, rng.randrange(4))}
    return rng.choice(SCALARS)


def generate_schema(rng, depth=3):
    """Generate a schema over a small set of keys and values, so that its keywords often interact."""
    if rng.random() < 0.06:
        return rng.random() < 0.6

    def generate_child():
        return generate_schema(rng, depth - 1)

    def generate_children():
        return [generate_child() for _ in range(rng.randint(1, 3))]

    def generate_keys():
        return rng.sample(KEYS, rng.randint(1, 2))

    factories = {
        "type": lambda: rng.choice([rng.choice(TYPES), rng.sample(TYPES, 2)]),
        "enum": lambda: [generate_value(rng, 1) for _ in range(3)],
        "const": lambda: generate_value(rng, 1),
        "required": generate_keys,
        "pattern": lambda: rng.choice(PATTERNS),
        "multipleOf": lambda: rng.choice([2, 3, 0.5]),
        "uniqueItems": lambda: True,
        "dependentRequired": lambda: {rng.choice(KEYS): generate_keys()},
    }
    for keyword in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
        factories[keyword] = lambda: rng.choice([-1, 0, 1, 1.5, 3])
    for noun in ("Length", "Items", "Properties", "Contains"):
        factories[f"min{noun}"] = factories[f"max{noun}"] = lambda: rng.randrange(3)
    nested = dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], generate_children)
    nested |= dict.fromkeys(["not", "if", "items", "contains", "additionalProperties", "propertyNames"], generate_child)
    nested["properties"] = nested["dependentSchemas"] = lambda: {key: generate_child() for key in generate_keys()}
    nested["patternProperties"] = lambda: {rng.choice(PATTERNS): generate_child()}
    names = rng.choices([*factories, "type", "type", *(list(nested) * 2 if depth else [])], k=rng.randint(1, 3))
    result = {name: (factories | nested)[name]() for name in names}
    if "if" in result:
        result |= {name: generate_child() for name in rng.sample(["then", "else"], rng.randint(1, 2))}
    if "items" in result and rng.random() < 0.3:
        result["items"] = {"$ref": "#"}
    return result
