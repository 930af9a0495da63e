"""The `doctor` command."""

import textwrap
from typing import Annotated, Any

import typer

from conceptry.utils.console import print_json

_OUTCOMES = {True: "ok", False: "FAILED", None: "skipped"}


def doctor(
    gpu: Annotated[
        bool, typer.Option("--gpu", help="Check and time the kernels, models and ranks on this node's GPUs.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show versions, devices and kernel back ends, and try an all-reduce. Also runs under srun.

    Example: conceptry doctor --gpu
    """
    from conceptry.trainer.doctor.examine import examine, examine_gpus

    if gpu:
        report = examine_gpus()
        if as_json:
            print_json(report)
        else:
            print_checks(report)
        raise typer.Exit(0 if report["passed"] else 1)
    if (findings := examine()) is None:
        return
    if as_json:
        print_json(findings)
    else:
        _print_findings(findings)
    if not findings["all_reduce"]["correct"]:
        raise typer.Exit(1)


def print_checks(report: dict[str, Any]) -> None:
    _print_versions(report["versions"])
    print(f"{'GPUs':<12}{', '.join(report['gpus'])}")
    for check in report["checks"]:
        print(f"\n{check['name']}: {_OUTCOMES[check['passed']]}, in {check['seconds']:.0f} s")
        for row in check["rows"]:
            if "passed" not in row:
                print(
                    "  {case:<12}{variant:<16}{0:>9.3f} ms{ratio:>7.2f}x".format(1e3 * row["seconds"], **row)
                )
                continue
            line = f"  {_OUTCOMES[row['passed']]:<8}{row['case']}"
            if "measure" in row:
                value = "not finite" if row["value"] is None else f"{row['value']:.1e}"
                line += f": {row['measure']} {value}, limit {row['limit']:g}"
            print(f"{line}: {row['reason']}" if "reason" in row else line)
        if check["error"]:
            print(textwrap.indent(check["error"], "  "))
    print("\nAll checks passed." if report["passed"] else "\nSome checks FAILED.")


def _print_versions(versions: dict[str, str | None]) -> None:
    for package, version in versions.items():
        print(f"{package:<12}{version or 'not installed'}")


def _print_findings(findings: dict[str, Any]) -> None:
    _print_versions(findings["versions"])
    for rank in findings["ranks"]:
        print("\nrank {rank} on {host}: {device} ({hardware}), {cpus} CPU(s)".format_map(rank))
        for backend, obstacle in rank["kernel_backends"].items():
            state = "usable" if obstacle is None else f"unusable: {obstacle}"
            print(f"  Langevin back end {backend}: {state}")
    trial = findings["all_reduce"]
    print(
        f"\nall-reduce of {trial['bytes'] >> 20} MiB over {len(findings['ranks'])} rank(s) with "
        f"{trial['backend']}: {'correct' if trial['correct'] else 'WRONG'}, {1000 * trial['seconds']:.1f} ms"
    )
