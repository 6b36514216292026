"""Prints the study's records as Markdown."""

import json
from collections import Counter

DTYPES = ("float32", "bfloat16", "all")


def outcome(record):
    return record["status"] if record["status"] in ("pass", "fail", "inconclusive") else "error"


def is_wrong(record):
    return outcome(record) != ("fail" if record["mutant"] else "pass")


def table(title, records, columns):
    """`columns` gives the heading for each outcome."""
    rows = [["dtype", title, *columns.values()], ["---"] * (len(columns) + 2)]
    for dtype in DTYPES:
        counts = Counter(outcome(each) for each in records if dtype in (each["dtype"], "all"))
        rows.append([dtype, counts.total(), *(counts[each] for each in columns)])
    print()
    for row in rows:
        print("|", " | ".join(map(str, row)), "|")


def describe(record):
    what = "correct"
    if record["mutant"]:
        what = f"{record['mutant']}, effect {record['effect']:.1e} in {record['shows']}"
    features = {name: value for name, value in record["features"].items() if value}
    return (
        f"- {record['id']} ({record['dtype']}; {what}): {record['status']}\n"
        f"  {record['message']}\n"
        f"  features: {json.dumps(features)}\n"
        f"  reference: {json.dumps(record['reference'])}"
    )


def summarise(records, lists_wrong):
    if lists_wrong:
        for record in sorted(filter(is_wrong, records), key=lambda each: each["id"]):
            print(describe(record))
    others = {"inconclusive": "inconclusive", "error": "errors"}
    correct = [each for each in records if not each["mutant"]]
    table("correct runs", correct, {"fail": "false alarms", **others})
    mutants = [each for each in records if each["mutant"]]
    table("mutants over 1e-4", mutants, {"fail": "caught", **others, "pass": "missed"})
    if records:
        print(f"\n{sum(each['seconds'] for each in records) / len(records):.1f} s for each job.")
