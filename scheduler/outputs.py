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
        self._clients = list(table.clients)

    def messages(self) -> dict[object, FromEngine]:
        """One for each client that has a row."""
        messages = {}
        for client in self._clients:
            (rows,) = (self.is_sent & (self._client_ids == id(client))).nonzero()
            if len(rows):
                messages[client] = self._message(rows)
        return messages

    def _message(self, rows: np.ndarray) -> FromEngine:
        message = FromEngine()
        outputs = message.outputs
        outputs.ids.extend(self._ids[rows].tolist())
        outputs.attempts.extend(self._attempts[rows].tolist())
        outputs.tokens.extend(self.tokens[rows].tolist())
        if self.details:
            has_details = np.zeros(len(self.tokens), bool)
            has_details[list(self.details)] = True
            (positions,) = has_details[rows].nonzero()
            for position, row in zip(positions.tolist(), rows[positions].tolist(), strict=True):
                outputs.details[position].CopyFrom(self.details[row])
        return message
