"""Reads the columns of an `Outputs` message as rows."""

from collections.abc import Iterator

from podserve.protos.engine_pb2 import OutputDetails, Outputs

NO_DETAILS = OutputDetails()  # shared by all ordinary tokens, so never written


def output_rows(outputs: Outputs) -> Iterator[tuple[int, int, int, OutputDetails]]:
    """Each row's request id, attempt, token and details."""
    details = [NO_DETAILS] * len(outputs.ids)
    for row, own_details in outputs.details.items():
        details[row] = own_details
    return zip(outputs.ids[:], outputs.attempts[:], outputs.tokens[:], details, strict=True)
