import argparse
import os

from benchmarks import figures
from benchmarks.overload import encoder, layer, many_models, network
from sparse8 import formats

PAGE = "reference/server-performance.md"
PARTS = {"network": network, "layer": layer, "models": many_models}


def main():
    parser = argparse.ArgumentParser(description="Benchmark the server under overload.")
    parser.add_argument(
        "--only", choices=PARTS, help="by default network and layer; models takes two minutes more"
    )
    parser.add_argument("--model", help="an embedder of 512 tokens; the docs are then left alone")
    options = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise SystemExit("this benchmark needs two cores")
    prefix = ["taskset", "--cpu-list", str(cores[-1])]
    os.sched_setaffinity(0, cores[:1])

    for name in [options.only] if options.only else ["network", "layer"]:
        part = PARTS[name]
        if part is network:
            state = formats.read_file(options.model) if options.model else encoder.encoder()
            rows = network.rows(prefix, state)
        else:
            rows = part.rows(prefix)
        if options.model:
            print(figures.table([*part.HEAD, figures.CPU_TITLE], rows), flush=True)
        else:
            topic, packages = f"overload-{name}", ("uvicorn", "grpcio")
            print(figures.publish_table(PAGE, topic, part.HEAD, rows, packages), flush=True)


if __name__ == "__main__":
    main()
