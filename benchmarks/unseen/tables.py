"""Prints the study's records as Markdown."""

import re
from collections import Counter

from forms import PHRASES

VISIBLE = 1e-4
DTYPES = ("float32", "mixed_bfloat16", "mixed_float16")
BANDS = {
    "above 1e-4": lambda r: r["effect"] > VISIBLE,
    "… with no bfloat16 part": lambda r: r["effect"] > VISIBLE and "bfloat16" not in r["narrow"],
    "… above 1e-2": lambda r: r["effect"] > 1e-2,
    "… above 0.3": lambda r: r["effect"] > 0.3,
    "1e-4 or less": lambda r: r["effect"] <= VISIBLE,
}


def outcome(record):
    return record["status"] if record["status"] in ("pass", "fail", "inconclusive") else "error"


def table(title, columns, rows):
    print(f"\n### {title}\n")
    for row in (columns, ["---"] * len(columns), *rows):
        print("|", " | ".join(map(str, row)), "|")


def counted(records, *outcomes):
    counts = Counter(map(outcome, records))
    return [len(records), *(counts[each] for each in outcomes)]


def diagnosis_row(label, records):
    right = wrong = none = 0
    for record in records:
        text = "\n".join(record["diagnosis"])
        named = {form for form, phrase in PHRASES.items() if re.search(phrase, text)}
        right += record["form"] in named
        wrong += bool(named - {record["form"]})
        none += not named
    return [label, len(records), right, wrong, none]


def rerun_line(record):
    arguments = record["arguments"]
    what = "error" if outcome(record) == "error" else "false alarm"
    if record["kind"] == "mutant" and what != "error":
        what = f"missed {record['mutant']}, effect {record['effect']:.1e}"
    return (
        f"- {what} ({record['dtype']}; {', '.join(record['operations'])}; ratio "
        f"{record['ratio']:.3g}): `python benchmarks/unseen/study.py --half {arguments['half']} "
        f"--only {arguments['seed']}`"
    )


def summarise(records):
    correct = [r for r in records if r["kind"] == "correct"]
    mutants = [r for r in records if r["kind"] == "mutant"]
    table(
        "Correct runs",
        ["dtype", "runs", "false alarms", "inconclusive", "errors"],
        [
            [dtype, *counted(found, "fail", "inconclusive", "error")]
            for dtype in DTYPES
            if (found := [r for r in correct if r["dtype"] == dtype])
        ],
    )
    table(
        "Mutants",
        ["dtype", "true effect", "mutants", "caught", "inconclusive", "missed", "errors"],
        [
            [dtype, band, *counted(found, "fail", "inconclusive", "pass", "error")]
            for dtype in DTYPES
            for band, holds in BANDS.items()
            if (found := [r for r in mutants if r["dtype"] == dtype and holds(r)])
        ],
    )
    caught = [r for r in mutants if r["last"] and r["status"] == "fail"]
    groups = {form: [r for r in caught if r["form"] == form] for form in (*PHRASES, "other")}
    table(
        "Diagnosis of caught mutants of the last operation",
        ["planted form", "caught", "it is named", "another is named", "none is named"],
        [diagnosis_row(form, found) for form, found in (groups | {"all": caught}).items()],
    )
    print("\n### False alarms, misses and errors\n")
    for record in correct:
        if outcome(record) in ("fail", "error"):
            print(rerun_line(record))
    for record in mutants:
        if outcome(record) == "error" or (
            record["status"] == "pass" and record["effect"] > VISIBLE
        ):
            print(rerun_line(record))
    print()
    for model, label in ((False, "programs"), (True, "models")):
        if times := [r["seconds"] for r in records if r["arguments"]["model"] == model]:
            print(f"{len(times)} {label}, {sum(times) / len(times):.2f} s each.")
