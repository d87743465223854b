"""Runs the programs that know a machine's GPUs."""

_TIMEOUT_SECONDS = 60


def output_of(*command: str) -> str:
    """Return what a program prints, or nothing if it is absent or hangs.

    Its exit status is ignored: `sysctl` and `rocm-smi` fail over one unknown key, and still print the others.
    """
    import subprocess

    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS, check=False
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace")
