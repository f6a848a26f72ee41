"""What the broker's and the runner's audit records share, in the Open Cybersecurity Schema."""

from typing import Any

VERSION = "1.3.0"
INFORMATIONAL, MEDIUM, HIGH = 1, 3, 4  # severity_id
SUCCESS, FAILURE = 1, 2  # status_id


def base_event(
    class_uid: int, activity: int, at: float, severity: int, *, simulated: bool, **metadata: object
) -> dict[str, Any]:
    """The attributes that every class requires."""
    return {
        "category_uid": class_uid // 1000,
        "class_uid": class_uid,
        "activity_id": activity,
        "type_uid": class_uid * 100 + activity,
        "time": round(at * 1000),
        "severity_id": severity,
        "metadata": {
            "version": VERSION,
            "product": {"name": "enclave-runner", "vendor_name": "enclave-runner"},
            "labels": ["simulated"] if simulated else [],
            **metadata,
        },
    }
