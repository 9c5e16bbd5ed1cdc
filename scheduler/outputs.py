"""What one step produced, in columns with a row for each sampled token."""

from collections import defaultdict

import numpy as np

from podserve.protos.engine_pb2 import FromEngine, OutputDetails
from podserve.scheduler.sequence import Sequence
from podserve.scheduler.slot_table import SlotTable


class StepOutputs:
    """Most rows are only a token, and a message for each would cost more than all scheduling."""

    def __init__(self, table: SlotTable, indices: np.ndarray, tokens: np.ndarray, is_sent: np.ndarray) -> None:
        """`indices` has each row's entry in the table, which may be vacated before the messages are written."""
        self.tokens = tokens
        self.is_sent = is_sent
        self.details: dict[int, OutputDetails] = defaultdict(OutputDetails)  # by row, for the few that have more
        self.finished: list[tuple[Sequence, OutputDetails]] = []  # each with the details of its last row
        self._ids = table.ids[indices]
        self._attempts = table.attempts[indices]
        self._client_ids = table.client_ids[indices]
        _, first_rows = np.unique(self._client_ids, return_index=True)
        self._clients = [sequence.client for sequence in table.sequences[indices[first_rows]]]

    def messages(self) -> dict[object, FromEngine]:
        """One for each client that has a row."""
        messages = {}
        for client in self._clients:
            is_included = self.is_sent & (self._client_ids == id(client))
            if is_included.any():
                messages[client] = self._message(is_included)
        return messages

    def _message(self, is_included: np.ndarray) -> FromEngine:
        message = FromEngine()
        outputs = message.outputs
        outputs.ids.extend(self._ids[is_included].tolist())
        outputs.attempts.extend(self._attempts[is_included].tolist())
        outputs.tokens.extend(self.tokens[is_included].tolist())
        new_rows = is_included.cumsum() - 1
        for row, details in self.details.items():
            if is_included[row]:
                outputs.details[new_rows.item(row)].CopyFrom(details)
        return message
