"""Recognises the failures of the machine that a user can mend, whichever library reports them."""

import re
import textwrap

# The wording of XLA on a CPU, a GPU and a TPU.
_OUT_OF_MEMORY = re.compile(r"out of memory|RESOURCE_EXHAUSTED.*(memory|allocat)", re.IGNORECASE)
# How google-auth, Google's storage client and TensorFlow name a refusal,
_REFUSAL_CLASSES = {
    *("DefaultCredentialsError", "RefreshError", "Unauthorized", "Forbidden"),
    *("UnauthenticatedError", "PermissionDeniedError"),
}
# and how gcsfs and TensorStore word one.
_REFUSAL_TEXT = re.compile(r"^Forbidden: |^(UNAUTHENTICATED|PERMISSION_DENIED): .*gs://")


def message_for(error: BaseException | None) -> str | None:
    """One message with the remedy, if `error` or a cause of it is such a failure."""
    if error is None:
        return None
    text = textwrap.shorten(str(error), 300).rstrip(".")
    if isinstance(error, MemoryError):
        return "Out of memory; use less data, or smaller batches."
    # Our own errors may quote a user's text, which could say anything.
    is_from_xla = isinstance(error, RuntimeError) or text.startswith("RESOURCE_EXHAUSTED")
    if is_from_xla and _OUT_OF_MEMORY.search(str(error)):
        return (
            f"A device ran out of memory ({text}). Lower train.batch_size or "
            "train.eval_batch_size; `gatework plan` tells what else would make the run fit."
        )
    kind = type(error).__name__
    is_unauthorised = kind == "HttpError" and getattr(error, "code", None) == 401
    if is_unauthorised or kind in _REFUSAL_CLASSES or _REFUSAL_TEXT.search(str(error)):
        return (
            f"Cloud Storage refused access ({text}). Log in with `gcloud auth application-default "
            "login`, or give this machine's service account the roles storage.objectUser and "
            "storage.legacyBucketReader on the bucket."
        )
    return message_for(error.__cause__)
