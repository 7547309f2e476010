import argparse
import os
import shutil

from benchmarks import figures
from benchmarks.http import sentences, throughput, upload

PAGE = "reference/server-performance.md"


def main():
    parser = argparse.ArgumentParser(description="Benchmark the service over loopback.")
    parser.add_argument("--only", choices=["throughput", "sentences", "upload"])
    parser.add_argument("--seconds", type=int, default=2, help="the length of one run")
    parser.add_argument("--rounds", type=int, default=3, help="runs for each figure")
    parser.add_argument("--connections", type=int, default=16)
    options = parser.parse_args()

    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2 or not all(map(shutil.which, ["wrk", "h2load", "micromamba"])):
        raise SystemExit(
            "this needs two cores, micromamba, wrk and h2load (apt install wrk nghttp2-client)"
        )
    # Servers share the last core, and take turns on it; the load comes from the first.
    on_server_core = ["taskset", "--cpu-list", str(cores[-1])]
    os.sched_setaffinity(0, cores[:1])

    def publish(topic, head, rows, *packages):
        print(figures.publish_table(PAGE, topic, head, rows, packages), flush=True)

    if options.only in (None, "throughput"):
        runs = options.seconds, options.rounds, options.connections
        rates, latencies = throughput.report(on_server_core, *runs)
        packages = "uvicorn", "grpcio", "torch", "onnxruntime"
        publish("layer-rates", throughput.RATES_HEAD, rates, *packages)
        publish("layer-latencies", throughput.LATENCIES_HEAD, latencies)
    if options.only in (None, "sentences"):
        rows = sentences.report(on_server_core, options.seconds, options.rounds)
        publish("sentences", sentences.HEAD, rows, "uvicorn", "tokenizers")
    if options.only in (None, "upload"):
        publish("uploads", upload.HEAD, upload.report(on_server_core))


if __name__ == "__main__":
    main()
