"""How often is a failure's first cause the planted one?

    parity selftest
    python benchmarks/unseen_scripts/study.py --half unseen --faulty 40
    python benchmarks/causes/score.py reports/results.json reports/script-study-unseen.jsonl

A failure's first cause is the first sentence, of its message and then its diagnosis, that names a
kind of mistake in kinds.toml. It is right if the planted fault is labelled with that kind. A wrong
one is confidently wrong if the sentence states it as a fact. Only jobs with the status `fail`
count: the selftest and the study say how many faults get that far.

Tune on the selftest and on the half `tuning`, and leave labels_unseen.toml unread.
"""

import argparse
import json
import re
import tomllib
from collections import Counter
from pathlib import Path

HERE = Path(__file__).resolve().parent
KINDS = tomllib.loads((HERE / "kinds.toml").read_text())
OUTCOMES = ("right", "no cause", "wrong hint", "confidently wrong")


def first_cause(sentences):
    """Its kind, whether it is stated as a fact, and the sentence; or None."""
    for sentence in sentences:
        matches = [
            (found.start(), kind, tone == "stated")
            for kind, tones in KINDS.items()
            for tone, patterns in tones.items()
            for found in filter(None, (re.search(each, sentence) for each in patterns))
        ]
        if matches:
            return *min(matches)[1:], sentence
    return None


def outcome(job, kinds):
    if not (cause := first_cause([job["message"], *job["diagnosis"]])):
        return "no cause", job["message"]
    kind, is_stated, sentence = cause
    if kind in kinds:
        return "right", sentence
    return "confidently wrong" if is_stated else "wrong hint", sentence


def failures(path):
    """Each with the set of labels that it belongs to, and its fault's name."""
    text = path.read_text()
    jobs = (
        json.loads(text)["results"]
        if path.suffix == ".json"
        else map(json.loads, text.splitlines())
    )
    for job in (each for each in jobs if each["status"] == "fail"):
        if job.get("mutant"):
            yield job["half"], job["mutant"], job
        elif job.get("selftest", {}).get("is_fault"):
            yield "selftest", re.search(r"fault=(\w+)", job["id"])[1], job


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", nargs="+", type=Path, help="results.json, or a study's records")
    parser.add_argument("--list", action="store_true", help="what is not right, but for `unseen`")
    options, totals = parser.parse_args(), {}
    for path in options.files:
        for group, fault, job in failures(path):
            labels = tomllib.loads((HERE / f"labels_{group}.toml").read_text())
            result, sentence = outcome(job, labels[fault])
            totals.setdefault(group, Counter())[result] += 1
            if options.list and result != "right" and group != "unseen":
                print(f"{result}: {job.get('case', group)}, {fault}: {sentence}")
    print(f"| Faults | Failures | {' | '.join(map(str.capitalize, OUTCOMES))} |")
    for group, counts in totals.items():
        cells = (f"{counts[each]} ({counts[each] / counts.total():.0%})" for each in OUTCOMES)
        print(f"| {group} | {counts.total()} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
