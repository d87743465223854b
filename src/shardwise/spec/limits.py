"""Sets limits well above real use. Input past them is refused at once, in place of a hang or an overflow."""

MAX_LAYERS = 10_000
MAX_DEVICES = 1_000_000
MAX_CONFIG_BYTES = 10 * 2**20
MAX_JOB_BYTES = 2**20
MAX_JOB_VALUES = 100_000  # in a job file, with its YAML aliases spelt out
MAX_DOCUMENT_BYTES = 100 * 2**20
MAX_DIMENSION = 100_000_000  # any width, vocabulary, head count, batch or length
MAX_TOKENS = 10**18
MAX_BYTES = 2**62
