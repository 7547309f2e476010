import argparse
import os
import shutil

from benchmarks.http import throughput, upload


def main():
    parser = argparse.ArgumentParser(description="Benchmark the service over loopback.")
    parser.add_argument("--only", choices=["throughput", "upload"])
    parser.add_argument("--seconds", type=int, default=3, help="the length of one wrk run")
    parser.add_argument("--rounds", type=int, default=3, help="wrk runs for each figure")
    parser.add_argument("--connections", type=int, default=16)
    options = parser.parse_args()

    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2 or not shutil.which("wrk"):
        raise SystemExit("this benchmark needs two cores and wrk (apt install wrk)")
    # Servers share the last core, and take turns on it; the load comes from the first.
    on_server_core = ["taskset", "--cpu-list", str(cores[-1])]
    os.sched_setaffinity(0, cores[:1])
    if options.only != "upload":
        throughput.report(on_server_core, options.seconds, options.rounds, options.connections)
    if options.only != "throughput":
        upload.report(on_server_core)


if __name__ == "__main__":
    main()
