import argparse
import os
import shutil

from benchmarks import figures
from benchmarks.http import throughput, upload


def main():
    parser = argparse.ArgumentParser(description="Benchmark the service over loopback.")
    parser.add_argument("--only", choices=["throughput", "upload"], help="and leave the docs alone")
    parser.add_argument("--seconds", type=int, default=2, help="the length of one run")
    parser.add_argument("--rounds", type=int, default=3, help="runs for each figure")
    parser.add_argument("--connections", type=int, default=16)
    options = parser.parse_args()

    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2 or not (shutil.which("wrk") and shutil.which("h2load")):
        raise SystemExit("this needs two cores, wrk and h2load (apt install wrk nghttp2-client)")
    # Servers share the last core, and take turns on it; the load comes from the first.
    on_server_core = ["taskset", "--cpu-list", str(cores[-1])]
    os.sched_setaffinity(0, cores[:1])
    parts = [figures.measured_on("uvicorn", "grpcio", "torch", "onnxruntime")]
    if options.only != "upload":
        runs = options.seconds, options.rounds, options.connections
        parts.append(throughput.report(on_server_core, *runs))
        print(parts[-1], flush=True)
    if options.only != "throughput":
        parts.append(upload.report(on_server_core))
        print(f"\n{parts[-1]}")
    if not options.only:
        figures.publish("guides/deployment.md", "service", "\n\n".join(parts))


if __name__ == "__main__":
    main()
