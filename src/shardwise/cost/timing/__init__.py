"""Time, from the kernel lists that the replay leaves. docs/time.md gives the method and its accuracy."""
