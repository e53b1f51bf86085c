"""Grounding of a reply's numbers and dates against the input, without a model."""

import json
import random
from datetime import date, timedelta
from decimal import Decimal

import pytest
from babel.dates import format_date
from babel.numbers import format_currency, format_decimal

import grammars
from serving.decoding.grounding.checker import GroundingChecker
from serving.decoding.grounding.index import InputIndex

NUMBER, INTEGER = {"type": "number"}, {"type": "integer"}
DECIMAL = {"anyOf": [NUMBER, {"type": "string"}]}
DATE, DATE_TIME = {"type": "string", "format": "date"}, {"type": "string", "format": "date-time"}
NULLABLE_DATE = {"anyOf": [DATE, {"type": "null"}]}
LOCALES = "en_US en_GB en_IN de_DE de_CH fr_FR es_ES it_IT pt_BR nl_NL sv_SE pl_PL ru_RU tr_TR zh_CN ja_JP ko_KR"


def check_reply(text, properties, reply, **options):
    contract = grammars.compile({"type": "object", "properties": properties})
    result = GroundingChecker(contract, InputIndex(text, **options)).check_reply(reply, json.loads(reply))
    return json.loads(result.apply_edits(reply), parse_float=Decimal), result


def check_value(text, field, written, key="v", **options):
    """Ground `written` against `text`. Return the final value as text, and the intervention kinds."""
    data, result = check_reply(text, {key: field}, f'{{"{key}": {written}}}', **options)
    return str(data[key]), [intervention.kind for intervention in result.interventions]


INCORRECT_NUMBERS = [
    ("Total EUR 76,40-", "76.4", "-76.40"),
    ("Card payment Bakery 27.80-", "27.8", "-27.80"),
    ("Saldo 1.250,00 €-", "1250", "-1250.00"),
    ("Total: −1.689,00 EUR", "1689", "-1689.00"),
    ("Balance -$520.00", "520", "-520.00"),
    ("Balance $-520.00", "520", "-520.00"),
    ("Ref 4471 -57.82", "57.82", "-57.82"),
    ("Ledger effect ₹(-)3,083.01", "3083.01", "-3083.01"),
    ("Investition: 4,3 Mio. EUR\nZuschuss: 41.500 EUR", "41.5", "41500"),
    ("Now minus 520", "520", "-520"),
    ("今天零下5度", "5", "-5"),
    ("営業利益 ▲1,200", "1200", "-1200"),
    ("Total USD (1,250.00)", "1250", "-1250.00"),
    ("Revenue 48,200\nCosts 51,950\nNet income (3,750)", "3750", "-3750"),
    ("Operating result (8,420)\nAmounts in brackets are negative.", "8420", "-8420"),
    ("Kaufpreis: 18.500 € inkl. MwSt., Anzahlung 2.000,00 €", "18.5", "18500"),
    ("Briefumschlag C5 2.000 0,12 240,00", "2.000", "2000"),
    ("Gesamtbetrag: 1.689,00 EUR", "1.689000", "1689.00"),
    ("Gewicht 1,250 kg, Preis 12,90 €", "1250", "1.250"),
    ("Total EUR 910,00", "91000", "910.00"),
    ("Saldo -12,75", "-1275", "-12.75"),
    ("2.134,20 EUR", "2.134", "2134.20"),
    ("2.134,20 EUR", "2.1342", "2134.20"),
    ("Total 1 689,50 €", "1.6895", "1689.50"),
    ("CHF 1'250.50", "1.2505", "1250.50"),
    ("Rs 1,23,456", "1.23456", "123456"),
    ("Umsatz 5 Mio. EUR", "5", "5000000"),
    ("Umsatz 1,2 Mrd. €", "1.2", "1200000000"),
    ("Umsatz 350 TEUR", "350", "350000"),
    ("Ventas de 2 mil millones", "2", "2000000000"),
    ("Выручка 7 млн руб.", "7", "7000000"),
    ("It raised $4.5m", "4.5", "4500000"),
    ("Charge -$    45.20", "45.2", "-45.20"),
    ("Revenue 9,100\nResult  ( 1,200 )", "1200", "-1200"),
    ("Loan of ₹12 lakh", "12", "1200000"),
    ("售出3.5万件", "3500", "35000"),
    ("가격은 3만원", "3", "30000"),
]
CORRECT_NUMBERS = [
    ("We sold 12,480 units.", "12480", "12,480"),
    ("多扣了１２８元。", "128", "１２８"),
    ("合計 １，２８０円", "1280", "１，２８０"),
    ("المبلغ ١٢٨", "128", "١٢٨"),
    ("人民币叁万伍仟元整", "35000", "叁万伍仟元"),
    ("大写：壹佰贰拾元伍角陆分", "120.56", "壹佰贰拾元伍角陆分"),
    ("约三点五万人", "35000", "三点五万"),
    ("共1亿2000万元", "120000000", "1亿2000万"),
    ("两万五", "25000", "两万五"),
    ("Send two hundred and fifty boxes.", "250", "two hundred and fifty"),
    ("It takes between five and ten days.", "10", "ten"),
    ("Bitte zweihundertfünfzig Stück", "250", "zweihundertfünfzig"),
    ("Add 1 1/2 cups", "1.5", "1 1/2"),
    ("Add 1½ cups", "1.5", "1½"),
    ("It is 1 and a half.", "1.5", "1 and a half"),
    ("Somme de 161€50", "161.5", "161€50"),
    ("Preis 76,- €", "76", "76,-"),
    ("VAT (19%) included", "0.19", "(19%)"),
    ("I bought a mug ($8.50) and a plate.", "8.5", "($8.50)"),
    ("within twenty (20) days", "20", "(20)"),
    ("Takes 10-15 days", "15", "15"),
    ("价格99元-199元", "199", "199"),
    ("Items\n- 5 apples", "5", "5"),
    ("Items\n-2 mugs\n-3 plates", "2", "-2"),
    ("From $9.99-$19.99", "9.99", "9.99"),
    ("2 百事可乐 6.00", "2", "2"),
    ("450 Grand Avenue", "450", "450"),
    ("Paid $40 T-Mobile bill", "40", "40"),
    ("Valued at $1.2 bil", "1200000000", "1.2 bil"),
    ("合計金額 ¥110,000-", "110000", "110,000-"),
    ("月薪8千-1.2万", "12000", "1.2万"),
    ("1,000円-2,000円", "2000", "2,000"),
    ("Revenue (£m) 1,248.2", "1248200000", "1,248.2"),
    ("单位：人民币千元\n收入 48,200", "48200000", "48,200"),
    ("(In millions, except per share)\nEPS 3.25", "3.25", "3.25"),
    ("Used in thousands of homes. Price $299", "299", "299"),
    ("Shipping: Free", "0", "Free"),
    ("入金 2026/04/30 209,288", "209288", "209,288"),
    ("Coffee - 3.50", "3.5", "3.50"),
    ("Bob,31,4", "4", "4"),
    ("Rooms 1,10 are free. We sold 12,480 units.", "12480", "12,480"),
    ("Host 192.168.100.200 served 12,480 requests", "12480", "12,480"),
    ("The rope is 5 m long.", "5", "5 m"),
    ("重3千克", "3", "3"),
    ("learning rate 3e-5", "0.00003", "3e-5"),
    ("Sum 1234567890123456789012345678901234.56", "1234567890123456789012345678901234.56", None),
]


@pytest.mark.parametrize(("text", "written", "expected"), INCORRECT_NUMBERS)
def test_incorrect_number_is_corrected(text, written, expected):
    assert check_value(text, NUMBER, written) == (expected, ["respelt"])
    assert check_value(text, NUMBER, expected) == (expected, [])


@pytest.mark.parametrize(("text", "written", "literal"), CORRECT_NUMBERS)
def test_correct_number_is_unchanged_and_has_span(text, written, literal):
    _, result = check_reply(text, {"v": NUMBER}, f'{{"v": {written}}}')
    assert (result.edits, result.interventions) == ([], [])
    assert text[slice(*result.spans["/v"])] == (literal or written)


@pytest.mark.parametrize(
    ("text", "written", "kind"),
    [
        ("Weight 1.234", "1.234", "ambiguous"),
        ("Net income (3,750)", "3750", "ambiguous"),
        ("Total 76.40 CR", "76.4", "ambiguous"),
        ("Total 76.40", "-76.4", "ambiguous"),
        ("Total 1 689,00 €", "689", "ambiguous"),
        ("5k followers", "5", "ambiguous"),
        ("Results (in thousands)\nRevenue 48,200", "48200", "ambiguous"),
        ("多扣了１２８元。", "123.45", "ungrounded"),
        ("It takes between five and ten days.", "15", "ungrounded"),
        ("Due date 14.03.2026", "14", "ungrounded"),
        ("Due date is soon", "2", "ungrounded"),
        ("Part B12", "12", "ungrounded"),
        ("Price 4,50 € each for 100 pieces; give the total", "450.0", "ungrounded"),
        ("Preis 12,50 EUR, 100 Stück. Gesamt?", "1250", "ungrounded"),
        ("4,50 € a day for a hundred days", "450", "ungrounded"),
        ("Rooms 1,10 are free. Total is 50 + 60.", "110", "ungrounded"),
        ("It cost 7 grand.", "7", "ambiguous"),
        ("T-shirt $25 M", "25", "ambiguous"),
        ("Amount:-5000/-", "5000", "ambiguous"),
        ("房租-3500元", "3500", "ambiguous"),
        ("$80,000 -$100,000", "100000", "ambiguous"),
        ("Reviews (1,234)\nPrice $19.99", "1234", "ambiguous"),
        ("Invoice 1,000.00\nPayment -500.00", "500", "ungrounded"),
        ("12,500.00 KGS", "12.5", "ungrounded"),
        ("5,5 pour cent", "0.055", "ungrounded"),
        ("Can you send Bob $250?", "520", "ungrounded"),
        ("设备维修费3500元", "99", "ungrounded"),
        ("Höhe: 1,25 m", "125", "ungrounded"),
    ],
)
def test_unverified_number_is_flagged_and_unchanged(text, written, kind):
    assert check_value(text, NUMBER, written) == (written, [kind])


def test_ambiguous_value_lists_alternatives():
    _, result = check_reply("Weight 1.234, on 03/04/2026", {"w": NUMBER, "d": DATE}, '{"w": 1.234, "d": "2026-03-04"}')
    assert [intervention.alternatives for intervention in result.interventions] == [("1234",), ("2026-04-03",)]


@pytest.mark.parametrize(
    ("text", "written", "expected"),
    [
        ("Invoice date: 03/04/2026\nDue date: 17/04/2026 (14 days)", "2026-03-04", "2026-04-03"),
        ("Invoice date: 03/04/2026\nDue date: 03/18/2026", "2026-04-03", "2026-03-04"),
        ("Factuurdatum\n6-2-2025\nVervaldatum\n20-2-2025", "2025-06-02", "2025-02-06"),
        ("Kassenbon 17.10.23 14:02 Summe 9,40 EUR", "2017-10-17", "2023-10-17"),
        ("Kassenbon 17.10.23", "2017-10-23", "2023-10-17"),
        ("Date : 05/06/2025\nTotal TTC 410,53 €", "2025-05-06", "2025-06-05"),
        ("Issued 4 March 2026", "2026-04-03", "2026-03-04"),
        ("Le 1er octobre 2024", "2024-01-10", "2024-10-01"),
        ("Madrid, 5 de marzo de 2026", "2026-05-03", "2026-03-05"),
        ("Paid Mar 4th, 2026", "2026-04-03", "2026-03-04"),
        ("Paid 04-Mar-26", "2026-04-03", "2026-03-04"),
        ("二〇二六年三月四日", "2026-04-03", "2026-03-04"),
        ("令和8年3月4日", "2026-04-03", "2026-03-04"),
        ("日期：２０２６／３／４", "2026-04-03", "2026-03-04"),
    ],
)
def test_incorrect_date_is_corrected(text, written, expected):
    assert check_value(text, DATE, f'"{written}"') == (expected, ["respelt"])
    assert check_value(text, DATE, f'"{expected}"') == (expected, [])


@pytest.mark.parametrize(
    ("text", "written"),
    [("Founded in March 1911.", "1911-03-01"), ("Founded in 1911.", "1911-01-01")],
)
def test_date_with_excess_precision_is_null_or_ungrounded(text, written):
    assert check_value(text, NULLABLE_DATE, f'"{written}"') == ("None", ["nulled"])
    assert check_value(text, DATE, f'"{written}"') == (written, ["ungrounded"])


@pytest.mark.parametrize(
    ("text", "written", "kinds"),
    [
        ("Chicago IL\n03/04/2026\nTOTAL 9.50", "2026-03-04", ["ambiguous"]),
        ("Golden Dragon 金龙\nDate: 11/12/25", "2025-11-12", ["ambiguous"]),
        ("Datum 26-03-04 summa 120,00 kr", "2026-03-04", ["ambiguous"]),
        ("From 03.04.2026 to 03.25.2026", "2026-03-04", []),
        ("01.03.2026-31.03.2026", "2026-03-31", []),
        ("1001,03/25/2026,45.00", "2026-03-25", []),
        ("3-5 March 2026", "2026-03-03", []),
        ("By the end of March 2026", "2026-03-31", []),
        ("Statement date Jan 14, 2026\nDec 28 Groceries", "2025-12-28", []),
        ("Statement date Jan 14, 2026\nDec 28 Groceries", "2026-12-28", ["ungrounded"]),
        ("Opens on May 4.", "2023-05-04", ["ungrounded"]),
    ],
)
def test_date_is_unchanged_unless_input_contradicts_it(text, written, kinds):
    assert check_value(text, NULLABLE_DATE, f'"{written}"') == (written, kinds)


@pytest.mark.parametrize(
    "context", ["请根据发票填写字段，不要编造。", "Give the result as JSON, as in the example below."]
)
def test_generation_keyword_in_context_does_not_disable_grounding(context):
    assert check_value("总计 25.00", NUMBER, "99", context=context) == ("99", ["ungrounded"])


@pytest.mark.parametrize(
    ("text", "reply", "kinds"),
    [
        ("营业收入350万元", {"value": 350, "unit": "万元"}, []),
        ("Revenue $5.2 million", {"value": 5.2, "unit": "USD million"}, []),
        ("Streaming -15.99", {"type": "purchase", "value": 15.99}, ["ambiguous"]),
    ],
)
def test_sibling_field_determines_unit_or_sign(text, reply, kinds):
    _, result = check_reply(text, dict.fromkeys(reply, True), json.dumps(reply))
    assert (result.edits, [intervention.kind for intervention in result.interventions]) == ([], kinds)


def test_amount_from_another_row_is_ungrounded():
    reply = json.dumps({"rows": [{"item": "Coffee", "price": 2.8}, {"item": "Tea", "price": 3.5}]})
    _, result = check_reply("Coffee 3.50\nTea 2.80", {"rows": {"type": "array"}}, reply)
    assert [intervention.kind for intervention in result.interventions] == ["ungrounded"] * 2


def test_computed_date_is_not_corrected_to_its_transposition():
    text = "Issued 2026-03-04, payable within 30 days"
    assert check_value(text, DATE, '"2026-04-03"') == ("2026-04-03", ["ungrounded"])


@pytest.mark.parametrize(("time", "kinds"), [("15:30:00", []), ("00:00:00", []), ("03:30:00", ["ungrounded"])])
def test_time_of_date_time_is_checked(time, kinds):
    assert check_value("5 March 2026 at 3:30 pm", DATE_TIME, f'"2026-03-05T{time}"')[1] == kinds


def test_format_precedence_is_locale_then_description_then_document():
    text, described_field = (
        "Sent 03/04/2026, due 03/18/2026",
        DATE | {"description": "The text writes dates as DD/MM/YYYY"},
    )
    assert check_value(text, DATE, '"2026-03-04"') == ("2026-03-04", [])
    assert check_value(text, described_field, '"2026-03-04"') == ("2026-04-03", ["respelt"])
    assert check_value(text, described_field, '"2026-03-04"', locale="en-US") == ("2026-03-04", [])
    assert check_value("Weight 1.234", NUMBER, "1.234", locale="de-DE") == ("1234", ["respelt"])


@pytest.mark.parametrize("locale", LOCALES.split())
def test_cldr_formats_are_parsed_per_locale(locale):
    rng = random.Random(locale)
    for _ in range(40):
        amount = Decimal(rng.randrange(-(10 ** rng.randint(3, 10)), 10**9)).scaleb(-2)
        day = date(2001, 1, 1) + timedelta(rng.randrange(9000))
        for formatted_text in (format_decimal(amount, locale=locale), format_currency(amount, "EUR", locale=locale)):
            assert check_value(f"X: {formatted_text}", NUMBER, str(amount), locale=locale) == (str(amount), []), (
                formatted_text
            )
            assert Decimal(check_value(f"X: {formatted_text}", NUMBER, str(abs(amount)), locale=locale)[0]) == amount, (
                formatted_text
            )
        for width in ("short", "medium", "long", "full"):
            formatted_text = format_date(day, width, locale)
            assert check_value(f"X: {formatted_text}", DATE, f'"{day}"', locale=locale) == (str(day), []), (
                formatted_text
            )


@pytest.mark.parametrize(
    ("key", "field", "text", "written", "kinds"),
    [
        ("cents", INTEGER, "EUR 910,00", "91000", []),
        ("revenue_millions", NUMBER, "Revenue 5 Mio", "5", []),
        ("revenue", NUMBER | {"description": "In millions"}, "Revenue $5,200,000", "5.2", []),
        ("discount", NUMBER, "Rabatt -10,00", "10", ["ambiguous"]),
        ("discount", NUMBER | {"minimum": 0}, "Rabatt -10,00", "10", []),
        ("v", NUMBER | {"description": "The absolute amount"}, "Paid -10.00", "10", []),
        ("v", NUMBER | {"description": "Negative for a loss"}, "A loss of 8,420", "-8420", []),
        ("revenue_musd", NUMBER, "Revenue $5.2 million", "5.2", []),
        ("v", NUMBER | {"description": "Revenue in $M"}, "Revenue $5.2 million", "5.2", []),
        ("guests", INTEGER, "My wife and I, budget $2k", "2", ["ungrounded"]),
        ("v", NUMBER | {"minimum": 0, "maximum": 100}, "MwSt 19%", "21", ["ungrounded"]),
        ("v", NUMBER | {"description": "Negative for debits"}, "Pay 1,973.00 CR\nFee 51.00 DR", "-1973", ["ambiguous"]),
        ("year", INTEGER, "On 14.01.2026", "2026", []),
        ("month", INTEGER, "On 14 March 2026", "3", []),
        ("phone", INTEGER, "Call 555-0123", "5550123", []),
        ("v", INTEGER, "Credit note CN-0088", "88", []),
        ("v", INTEGER | {"default": 1}, "A mug", "1", []),
        ("v", INTEGER | {"minimum": 1, "maximum": 5}, "Over 4 million people love it", "4", []),
        ("v", NUMBER | {"description": "Estimate the price"}, "A steel flask", "19.5", []),
        ("v", INTEGER | {"description": "How many people are named"}, "Ann met Bob.", "2", []),
        ("guests", INTEGER | {"description": "Number of guests"}, "Guests: 4", "2", ["ungrounded"]),
        ("rating", INTEGER, "A steel flask", "4", ["ungrounded"]),
        ("v", INTEGER, "Tea 4.00\nCake 2.50\nTotal 6.50", "2", []),
        ("age", INTEGER, "Make up a person.", "34", []),
        ("v", INTEGER, "What is 17 times 3?", "51", []),
        ("v", NUMBER, "Invoice 17 has no amounts. Questions?", "51", ["ungrounded"]),
    ],
)
def test_schema_and_request_determine_which_fields_are_grounded(key, field, text, written, kinds):
    assert check_value(text, field, written, key) == (written, kinds)


@pytest.mark.parametrize(("code", "kinds"), [("SO-77120", []), ("SO-12345", ["ungrounded"])])
def test_code_is_compared_with_full_width_input(code, kinds):
    field = {"type": "string", "pattern": r"^SO-\d{5}$"}
    assert check_value("订单号ＳＯ－７７１２０，多扣了。", field, f'"{code}"') == (code, kinds)


@pytest.mark.parametrize("key", ["incentive", "recent_total", "percent"])
def test_cent_substring_in_key_does_not_scale_value(key):
    assert check_value("EUR 910,00", NUMBER, "91000", key) == ("910.00", ["respelt"])


@pytest.mark.parametrize(
    ("text", "written", "expected"),
    [
        ("Gesamtbetrag: 1.689,00 EUR", '"1.689,00"', "1689.00"),
        ("Gesamtbetrag: 1.689,00 EUR", '"1.689000"', "1689.00"),
        ("Total EUR 76,40-", '"76.40"', "-76.40"),
        ("Total EUR 76,40-", '"76,40-"', "-76.40"),
        ("Total $1,250.50", '"$1,250.50"', "1250.50"),
        ("Total 76.40", "76.40", "76.40"),
        ("Total 0.12345678901234567890123", "0.12345678901234567890123", "0.12345678901234567890123"),
    ],
)
def test_decimal_string_preserves_precision(text, written, expected):
    assert check_reply(text, {"v": DECIMAL}, f'{{"v": {written}}}')[0] == {"v": expected}


def test_correction_violating_schema_is_conflict_or_null():
    _, result = check_reply("Total 76,40-", {"v": NUMBER | {"minimum": 0}}, '{"v": 76.4}')
    assert (result.conflict.keyword, result.conflict.text) == ("minimum", "76,40-")
    assert check_value("Total 76,40-", {"type": ["number", "null"], "minimum": 0}, "76.4") == ("None", ["nulled"])


def test_equal_literals_are_located_by_row_and_label():
    row = {"type": "object", "properties": {"item": {"type": "string"}, "amount": NUMBER}}
    text = "Tea 2.50\nTea 2.50\nTea returned 2.50-\nTotal 2.50"
    rows = [{"item": item, "amount": 2.5} for item in ("Tea", "Tea", "Tea returned")]
    reply = json.dumps({"rows": rows, "total": 2.5})
    _, result = check_reply(text, {"rows": {"type": "array", "items": row}, "total": NUMBER}, reply)
    assert [text.count("\n", 0, start) for start, _ in result.spans.values()] == [0, 1, 2, 3]
    assert [*map(str, result.interventions)] == ["/rows/2/amount: ambiguous (it may also be -2.50)"]


def test_partial_numeral_is_ambiguous_when_reply_has_full_numeral():
    _, result = check_reply("Net 6 122,30", {"net": NUMBER, "tax": NUMBER}, '{"net": 6122.3, "tax": 122.3}')
    assert [(intervention.kind, intervention.pointer) for intervention in result.interventions] == [
        ("ambiguous", "/tax")
    ]


def test_space_separated_digits_are_two_numbers_when_reply_has_both():
    _, result = check_reply("Chaise 2 120,00", {"n": INTEGER, "price": NUMBER}, '{"n": 2, "price": 120}')
    assert (result.edits, result.interventions) == ([], [])


@pytest.mark.parametrize("written", ["0", "1"])
def test_number_word_in_instructions_does_not_ground_value(written):
    context = "Reply with one object. Use null for the rest."
    assert check_value("Total 9.50", NUMBER, written, context=context) == (written, ["ungrounded"])


def test_context_grounds_a_value_without_a_span():
    data, result = check_reply("Give the total.", {"v": NUMBER}, '{"v": 76.4}', context="Total EUR 76,40-")
    assert (data, result.spans) == ({"v": Decimal("-76.40")}, {})


@pytest.mark.parametrize("seed", range(40))
def test_random_input_yields_valid_json_and_stable_prefix(seed):
    rng = random.Random(seed)
    pieces = [
        *"0123456789" * 3,
        *".,-/() \n:€万年月日%'e½",
        " Mio",
        "March ",
        "EUR ",
        "CR",
        "三",
        "十",
        "点",
        "2026",
        " five ",
    ]
    contract = grammars.compile({"type": "array", "items": {"anyOf": [NUMBER, NULLABLE_DATE]}})
    for _ in range(25):
        index = InputIndex("".join(rng.choices(pieces, k=60)))
        values = [
            float(abs(number)) / rng.choice([1, 1, 1000]) for number in index.numbers.values() if abs(number) < 1e99
        ]
        reply = json.dumps([*values, f"2026-{rng.randint(1, 12):02}-{rng.randint(1, 12):02}"])
        final_text = GroundingChecker(contract, index).check_reply(reply, json.loads(reply)).apply_edits(reply)
        contract.validate(final_text)
        checker = GroundingChecker(contract, index)
        for length in range(0, len(reply), 3):
            assert final_text.startswith(reply[: checker.get_stable_length(reply[:length].encode())])
