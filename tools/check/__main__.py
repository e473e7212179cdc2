"""Every comparison with a peer, and the other checks that are too long for the tests: `make check CHECK="PART ..."`."""

from tools import parts

PARTS = {
    "conformance": "conformance",
    "detection": "detection",
    "ffi": "native/ffi.sh",
    "install": "install.sh",
    "kills": "kills",
    "language": "language",
    "loops": "loops",
    "models": "models",
    "neon": "native/neon.sh",
    "newest-jax": "newest_jax.sh",
    "opsets": "writer.opsets",
    "paddle": "paddle_ops",
    "paddle-heads": "paddle_edits.heads",
    "paddle-tuned": "paddle_edits.tuned",
    "predictions": "predictions",
    "quantization": "quantization",
    "round-trip": "writer.round_trip",
    "sanitize": "native/sanitize.sh",
    "slim": "slim.sh",
    "threads": "native/threads.sh",
    "tagging": "tagging",
    "writer": "writer.cases",
}

raise SystemExit(parts.run("tools.check", PARTS))
