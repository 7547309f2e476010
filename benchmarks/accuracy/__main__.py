"""Compresses models, scores them on texts that they never saw, times them, and rewrites the docs.

It counts for itself, with none of the code that gives `sparse8 compress` its report.
"""

import argparse
import os

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")

from benchmarks import figures
from benchmarks.accuracy import compression_time, plot, scores
from benchmarks.accuracy.cases import STUDIES

PAGE, TIME = "reference/compression.md", "time"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*STUDIES, TIME], default=[*STUDIES, TIME])
    for name in parser.parse_args().only:
        if name == TIME:
            head, rows = ["Release"], compression_time.rows()
        else:
            found = scores.measure(STUDIES[name])
            head, rows = ["Options", "Figure"], scores.rows(STUDIES[name], found)
            if STUDIES[name].is_plotted:
                plot.save(STUDIES[name], found)
        print(figures.publish_table(PAGE, name, head, list(rows)), end="\n\n", flush=True)


main()
