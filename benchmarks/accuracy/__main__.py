"""Compresses DistilBERT and MiniLM, and writes their accuracy and speed into the docs.

It keeps each finished point, so a run that is stopped goes on from there.
"""

import argparse
from pathlib import Path

from benchmarks import figures
from benchmarks.accuracy import page
from benchmarks.accuracy.cases import CASES
from benchmarks.accuracy.runs import Runs

STAGES = "compress", "score", "time", "publish"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", nargs="+", choices=CASES, default=list(CASES))
    add("--minutes", type=float, default=30, help="for each recovered model, pruning included")
    add("--scored", type=int, default=2000, help="how many texts to score on, up to 5,000")
    add("--one-shot", nargs="*", type=float, help="sparsities, in place of the model's own")
    add("--recovered", nargs="*", type=float, help="the same, to recover")
    add("--no-search", action="store_true", help="leave out --max-error")
    add("--stages", nargs="+", choices=STAGES, default=STAGES)
    add("--folder", type=Path, default=figures.DOCS.parent / "build" / "accuracy")
    options = parser.parse_args()

    given = {name: getattr(options, name) for name in ("one_shot", "recovered")}
    changes = {name: shares for name, shares in given.items() if shares is not None}
    changes |= {"max_error": None} if options.no_search else {}
    for name in options.model:
        case = CASES[name]._replace(**changes)
        runs = Runs(case, options.folder / name, options.minutes, options.scored)
        for stage in STAGES[:-1]:
            if stage in options.stages:
                getattr(runs, stage)()
        if "time" in options.stages:
            print(f"\n{case.title}\n\n{page.text(runs)}", flush=True)
        if "publish" in options.stages:
            image = f"accuracy-{name}-{figures.CPU}.png"
            page.plot(runs, figures.DOCS / image)
            shown = f"![{case.title}: {case.measure} against speed]({image})\n\n{page.text(runs)}"
            figures.publish("compress-models.md", name, shown)


if __name__ == "__main__":
    main()
